// Writes an expression in terms of a rollup's grain, which is all that the rollup knows of a row.
import { Term } from "../claims/terms.ts";
import type { ir } from "../internals.ts";
import { type Change, rewrite, sqlOf } from "../levels/measures.ts";
import { numberTypeOf } from "../numbers/types.ts";
import { written } from "./plans.ts";

/** Thrown for an expression that needs more than the grain. The message names what it needs. */
export class OffGrain extends Error {}

/** Each period lies within one of each that follows it. A week does not, and holds whole days. */
const PERIODS = ["second", "minute", "hour", "day", "month", "quarter", "year"];
const DAY = PERIODS.indexOf("day");
/** By period, what every time literal at its start ends with, once it has all its parts. */
const STARTS = [/:\d\d$/, /:00$/, /:00:00$/, / 00:00:00$/, /-01 00:00:00$/]
  .concat(/-(01|04|07|10)-01 00:00:00$/, /-01-01 00:00:00$/);

const isInRecord = ({ field }: Term) => field?.parent.structDef.type === "record";

/** What a term computes, without the names and brackets around it. */
export function coreOf(term: Term): Term {
  const { e, parts } = term;
  const isWrapper = /^(field|\(\)|filterCondition)$/.test(e.node) && !("edit" in e);
  return isWrapper && parts.length && !isInRecord(term) ? coreOf(parts[0]) : term;
}

/** A number with no fixed scale. One group has 1.0 and 1.00, or 0.0 and -0.0, which read apart. */
function looseNumberIn(term: Term): Term | undefined {
  const def = term.field?.fieldDef;
  const isFraction = def?.type === "number" && !/int/.test(def.numberType ?? "");
  const isLoose = isFraction && numberTypeOf(def)?.scale === undefined;
  return isLoose ? term : term.parts.map(looseNumberIn).find(Boolean);
}

const writesText = (e: ir.Expr) =>
  e.node === "cast"
    ? !("dstType" in e) || e.dstType.type === "string"
    : e.node === "function_call" && /^concat$/i.test(e.name);

const standingFor = (e: ir.Expr, sql: string) =>
  ({ ...written([sql]), typeDef: e.typeDef }) as ir.Expr;

export class Grain {
  /** `columns` has the SQL that reads each column, by that of the `coreOf` its dimension. */
  constructor(private readonly columns: Map<string, string>) {}

  /** The SQL for a term. It is just that of a column if the term is one of the grain's. */
  sqlOf(term: Term): string {
    const core = coreOf(term), { level, source, e } = core;
    if (core.reads.length === 0) return term.sql;
    const column = this.columns.get(core.sql);
    if (column) return column;
    if (e.node === "field") throw new OffGrain(term.label);
    const loose = writesText(e) && looseNumberIn(core);
    if (loose) throw new OffGrain(`${loose.label}::string`);
    try {
      return `(${sqlOf(level, source, this.fromParts(core))})`;
    } catch (error) {
      // The name of a source's dimension says more than those of the columns behind it.
      const { field } = term, isDeclared = field?.parent.structDef.fields.includes(field.fieldDef);
      throw error instanceof OffGrain && isDeclared ? new OffGrain(term.label) : error;
    }
  }

  private fromParts(term: Term): ir.Expr {
    const { level, source, e } = term, of = (each: ir.Expr) => new Term(level, source, each);
    const replaced = (each: ir.Expr) =>
      of(each).reads.length ? standingFor(each, this.sqlOf(of(each))) : each;
    const zone = level.getQueryInfo().queryTimezone;

    if (e.node === "trunc" || e.node === "extract" || e.node === "cast") {
      const column = this.truncation(of(e.e), periodsBehind(e, zone));
      if (column) return { ...e, e: standingFor(e.e, column) } as ir.Expr;
    }
    if ((e.node === ">=" || e.node === "<") && !zone) {
      const { left, right } = e.kids;
      const column = this.truncation(of(left), periodsStartingAt(coreOf(of(right)).e));
      if (column) return { ...e, kids: { left: standingFor(left, column), right } };
    }
    // Malloy truncates and shifts in one step, which is not the same as two when the clocks change.
    if (e.node === "delta" && e.kids.base.node === "trunc") {
      const { base, delta } = e.kids;
      const isLocal = zone && PERIODS.slice(0, DAY).includes(base.units);
      const start = isLocal ? { ...base, e: replaced(base.e) } : this.fromParts(of(base));
      return { ...e, kids: { base: start, delta: replaced(delta) } } as ir.Expr;
    }
    const ofParts: Change = (each) => each === e ? undefined : replaced(each);
    return rewrite(e, source, ofParts);
  }

  /** The column that holds a time truncated to one of these periods, if there is one. */
  private truncation({ level, source, e }: Term, periods: string[]): string | undefined {
    const typeDef = e.typeDef ?? new Term(level, source, e).field?.fieldDef;
    if (!/^(date|timestamp)/.test(typeDef?.type ?? "")) return;
    for (const units of periods) {
      if (typeDef!.type === "date" && PERIODS.slice(0, DAY).includes(units)) continue;
      const truncated = { node: "trunc", e: { ...e, typeDef }, units } as ir.Expr;
      const column = this.columns.get(new Term(level, source, truncated).sql);
      if (column) return column;
    }
  }
}

/** The periods within which a truncation, an extraction or a cast to a date has one value. */
function periodsBehind(e: ir.TimeTruncExpr | ir.TimeExtractExpr | ir.TypecastExpr, zone?: string) {
  const unit = e.node === "cast" ? "dstType" in e && e.dstType.type === "date" && "day" : e.units;
  // Postgres rounds the fraction of a second that it extracts.
  if (!unit || (e.node === "extract" && unit === "second")) return [];
  const last = /^(week|day_of_)/.test(unit) ? DAY : PERIODS.indexOf(unit);
  // Malloy truncates to an hour in UTC, and some zones start their days within such an hour.
  const first = zone && !(e.node === "trunc" && last < DAY) ? DAY : 0;
  const own = e.node === "trunc" && unit === "week" ? [unit] : [];
  return [...own, ...PERIODS.slice(first, last + 1)];
}

/** The periods that start at a literal, so that all of each is on one side of it. */
function periodsStartingAt(e: ir.Expr): string[] {
  const isPlain = e.node === "dateLiteral" || (e.node === "timestampLiteral" && !e.timezone);
  if (!isPlain || !/^\d{4}-\d\d-\d\d( \d\d:\d\d:\d\d)?$/.test(e.literal)) return [];
  const time = `${e.literal} 00:00:00`.slice(0, 19);
  return PERIODS.filter((_, at) => STARTS[at].test(time));
}
