// Finds every column that a definition uses, and how. Only lineage asks, so no build pays for it.
import { expressionIsCalculation, isAtomic } from "@malloydata/malloy";
import { childrenOf, nameOf } from "../expressions.ts";
import { grammar as g, idToStr, type ir, parseTree } from "../internals.ts";
import { type Node, rulesIn } from "../tree.ts";
import type { Block } from "./traces.ts";

/** `malloy_core.compile.uses.How`. */
type How = "value" | "filter" | "join" | "grouping" | "count" | "rows";
/** JSON of how, a kind, a connection, a text and a name. The text of a `field` is its unit. */
type Use = string;
type Uses = Set<Use>;

/** What a field's value comes from, and what reading it adds to the rows: the joins on its way. */
interface Traced {
  value: Uses;
  rows: Uses;
  members?: Scope;
  isMeasure?: boolean;
}
interface Scope {
  field(name: string): Traced | undefined;
  names: string[];
  /** What decides which rows there are. */
  rows: Uses;
  /** The table whose rows `count()` counts. */
  counted: Uses;
}

const use = (...parts: [How, "table" | "sql" | "field", string, string, string]): Uses =>
  new Set([JSON.stringify(parts)]);
const union = (...all: (Uses | undefined)[]): Uses => new Set(all.flatMap((x) => [...x ?? []]));
const merged = (all: (Traced | undefined)[]): Traced => ({
  value: union(...all.map((each) => each?.value)),
  rows: union(...all.map((each) => each?.rows)),
});
const whole = (traced?: Traced) => union(traced?.value, traced?.rows);
/** The same columns, where their values serve to filter, join or group. */
const serving = (how: How, uses: Uses): Uses =>
  new Set([...uses].map((each) => each.replace(/^\["value"/, `["${how}"`)));
const NO_SCOPE: Scope = { field: () => undefined, names: [], rows: new Set(), counted: new Set() };

class UseTracer {
  /** What the definition's own text names, even where nothing depends on that. */
  readonly named: Uses = new Set();
  private readonly sources = new Map<ir.StructDef, Scope>();

  constructor(
    private readonly model: ir.ModelDef,
    private readonly blocks: Map<string, Block>,
    private readonly unit: string,
    /** The names in its `except:` and `include`, which Malloy's model no longer has. */
    private readonly listed: string[],
  ) {}

  query(query: ir.Query): Scope {
    const ref = query.compositeResolvedSourceDef ?? query.structRef;
    const input = this.source(
      typeof ref === "string" ? this.model.contents[ref] as ir.SourceDef : ref,
    );
    const rows = union(input.rows, this.condition("filter", query.filterList, input));
    const unit = query.location?.url ?? this.unit;
    const output = this.pipeline(query.pipeline, { ...input, rows }, unit === this.unit);
    const field = (name: string) => {
      const found = output.field(name);
      const own = use("value", "field", "", unit, name);
      return found && { ...found, value: union(found.value, own) };
    };
    return { ...output, field };
  }

  source(source: ir.StructDef): Scope {
    let scope = this.sources.get(source);
    if (!scope) {
      const columns = this.columns(source);
      scope = this.extended(source.fields, columns, NO_SCOPE);
      const filters = "filterList" in source ? source.filterList : [];
      scope.rows = union(columns.rows, this.condition("filter", filters, scope));
      scope.counted = columns.counted;
      this.sources.set(source, scope);
      if (source.location?.url === this.unit) {
        const key = "primaryKey" in source && source.primaryKey ? [source.primaryKey] : [];
        this.note(key.map(scope.field));
        this.note(this.listed.map((name) => scope!.field(name) ?? columns.field(name)));
      }
    }
    return scope;
  }

  /** The columns beneath a source, before it renames or adds any. */
  private columns(source: ir.StructDef): Scope {
    if (source.type === "query_source") return this.query(source.query);
    if (source.type === "composite") {
      const parts = source.sources.map((part) => this.source(part));
      return {
        field: (name) => merged(parts.map((part) => part.field(name))),
        names: [],
        rows: union(...parts.map((part) => part.rows)),
        counted: union(...parts.map((part) => part.counted)),
      };
    }
    if (source.type !== "table" && source.type !== "sql_select") return NO_SCOPE;
    const table = source.type === "table"
      ? source.tablePath
      : this.blocks.get(source.selectStr)?.stored?.relation;
    const text = table ?? (source as ir.SQLSourceDef).selectStr;
    const from = (how: How, name = "") =>
      use(how, table ? "table" : "sql", source.connection, text, name);
    return {
      field: (name) => ({ value: from("value", name), rows: new Set() }),
      names: [],
      rows: from("rows"),
      counted: from("count"),
    };
  }

  /** A source's fields, or those that a stage's `extend:` adds to `outer`. */
  private extended(fields: ir.FieldDef[], columns: Scope, outer: Scope): Scope {
    const byName = new Map(fields.map((field) => [nameOf(field), field]));
    const traced = new Map<string, Traced | undefined>();
    const scope: Scope = {
      ...outer,
      counted: union(outer.counted, columns.counted),
      names: [...outer.names, ...byName.keys()],
      field: (name) => {
        const field = byName.get(name);
        if (!field) return outer.field(name);
        if (!traced.has(name)) {
          // A join's condition names the join itself.
          const members = isSource(field) ? this.source(field) : undefined;
          traced.set(name, members && { ...merged([]), members });
          traced.set(name, this.field(field, scope, columns));
        }
        return traced.get(name);
      },
    };
    const own = fields.filter((field) => isDefined(field) && field.location?.url === this.unit);
    this.note(own.map(nameOf).map(scope.field));
    return scope;
  }

  private field(field: ir.FieldDef, scope: Scope, columns: Scope): Traced | undefined {
    const itself = use("value", "field", "", field.location?.url ?? "", nameOf(field));
    if (isSource(field)) {
      const members = this.source(field), on = field.onExpression ? [field.onExpression] : [];
      const joining = union(this.condition("join", on, scope), serving("join", itself));
      return { value: joining, rows: union(joining, members.rows), members };
    }
    const found = field.type === "turtle"
      ? this.nest(field, scope, field.location?.url === this.unit)
      : field.e && field.e.node !== "compositeField"
      ? this.expression(field.e, scope)
      : columns.field(field.name);
    if (!found || !isDefined(field)) return found;
    return { ...found, value: union(found.value, itself), isMeasure: isMeasure(field) };
  }

  private nest(view: ir.TurtleDef, input: Scope, isOwn: boolean): Traced {
    const members = this.pipeline(view.pipeline, { ...input, rows: new Set() }, isOwn);
    const value = union(members.rows, ...members.names.map(members.field).map(whole));
    return { value, rows: new Set(), members: { ...members, rows: new Set() } };
  }

  private pipeline(stages: ir.PipeSegment[], input: Scope, isOwn: boolean): Scope {
    return stages.reduce((scope, stage) => this.stage(stage, scope, isOwn), input);
  }

  private stage(stage: ir.PipeSegment, input: Scope, isOwn: boolean): Scope {
    if (stage.type === "raw") return input;
    const added = "extendSource" in stage ? stage.extendSource ?? [] : [];
    const scope = this.extended(added, NO_SCOPE, input), outputs = new Map<string, Traced>();
    const output: Scope = { ...input, field: (name) => outputs.get(name) };
    const rows = [input.rows, ...(stage.alwaysJoins ?? []).map((join) => scope.field(join)?.rows)];
    if (stage.type === "index") {
      const paths = stage.indexFields.map((field) => field.path);
      if (stage.weightMeasure) paths.push([stage.weightMeasure]);
      const indexed = merged(paths.map((path) => follow(path, scope)));
      for (const field of stage.outputStruct.fields) outputs.set(nameOf(field), indexed);
    } else {
      const dimensions = stage.outputStruct.fields.map(nameOf);
      for (const field of stage.queryFields) {
        const name = field.type === "fieldref" ? field.path.at(-1)! : nameOf(field);
        const found = field.type === "fieldref"
          ? follow(field.path, scope)
          : field.type === "turtle"
          ? this.nest(field, scope, isOwn)
          : field.e
          ? this.expression(field.e, scope, output)
          : scope.field(field.name);
        if (!found) continue;
        outputs.set(name, found);
        const isGroup = field.type === "fieldref" ? !found.isMeasure : !isMeasure(field);
        if (isGroup && stage.type === "reduce") rows.push(serving("grouping", found.value));
      }
      for (const { field } of stage.limit === undefined ? [] : stage.orderBy ?? []) {
        const ranked = output.field(typeof field === "number" ? dimensions[field - 1] : field);
        rows.push(serving("filter", union(ranked?.value)));
      }
    }
    rows.push(this.condition("filter", stage.filterList, scope, output));
    for (const [name, found] of outputs) {
      rows.push(found.rows);
      outputs.set(name, { ...found, rows: new Set(), isMeasure: false });
    }
    if (isOwn) this.note([...outputs.values(), ...this.listed.map(scope.field)]);
    return { ...output, names: [...outputs.keys()], rows: union(...rows) };
  }

  private condition(how: How, conditions: ir.Expr[] = [], scope: Scope, output?: Scope): Uses {
    const found = merged(conditions.map((each) => this.expression(each, scope, output)));
    return union(serving(how, found.value), found.rows);
  }

  private expression(node: ir.Expr, scope: Scope, output?: Scope): Traced {
    const parts: (Traced | undefined)[] = [], none: Uses = new Set();
    for (const pending = [node]; pending.length;) {
      const next = pending.pop()!;
      if (next.node === "filteredExpr") {
        const filters = merged(next.kids.filterList.map((x) => this.expression(x, scope, output)));
        parts.push({ ...filters, value: serving("filter", filters.value) });
        pending.push(next.kids.e);
        continue;
      }
      if (next.node === "field") parts.push(follow(next.path, scope));
      if (next.node === "outputField") parts.push(output?.field(next.name));
      if (next.node === "function_call") {
        parts.push(...(next.partitionBy ?? []).map((name) => output?.field(name)));
      }
      if (next.node === "aggregate") {
        const path = next.structPath ?? [], of = path.length ? follow(path, scope) : undefined;
        const counted = next.function === "count" && (of ? of.members?.counted : scope.counted);
        const value = counted || (of && !of.members ? of.value : none);
        parts.push({ value, rows: of?.rows ?? none });
      }
      if (next.node === "genericSQLExpr") {
        // The SQL of `sql_number(…)` and its like may name a column by itself.
        const words = new Set(next.src.join(" ").toLowerCase().match(/[\p{L}\p{N}_]+/gu));
        const columns = scope.names.filter((name) => words.has(name.toLowerCase()));
        parts.push(...columns.map(scope.field).filter((each) => !each?.members));
      }
      pending.push(...childrenOf(next));
    }
    return merged(parts);
  }

  private note(fields: (Traced | undefined)[]) {
    for (const each of whole(merged(fields))) this.named.add(each);
  }
}

/** Whether a field is more than a column under its own name. */
const isDefined = (field: ir.FieldDef) =>
  !isAtomic(field) || Boolean(field.e) || nameOf(field) !== field.name;

/** A nest in a query's result has a connection too, but is a column. */
const isSource = (field: ir.FieldDef): field is ir.SourceDef & ir.JoinBase =>
  "connection" in field && !isAtomic(field);

const isMeasure = (field: ir.FieldDef) =>
  field.type === "turtle" || (isAtomic(field) && expressionIsCalculation(field.expressionType));

/** The field at the end of a path. A record's members come from its column. */
function follow([first, ...rest]: string[], scope: Scope): Traced | undefined {
  return rest.reduce((outer, name) => {
    const inner = outer?.members?.field(name);
    return inner ? { ...inner, rows: union(outer!.rows, inner.rows) } : outer;
  }, scope.field(first));
}

function listedNames(node: Node, isListed = false): string[] {
  if (node instanceof g.FieldNameContext) return isListed ? [idToStr(node.id())] : [];
  isListed ||= node instanceof g.DefExploreEditFieldContext ||
    node instanceof g.IncludeBlockContext || node instanceof g.StarQualifiedContext;
  return rulesIn(node).flatMap((child) => listedNames(child, isListed));
}

/** The uses of a unit's source or query, as `malloy_core.compile.uses` reads them. */
export function usesOf(
  named: ir.Query | ir.SourceDef,
  model: ir.ModelDef,
  blocks: Map<string, Block>,
  unit: { url: string; text: string },
) {
  const mayList = /except|accept|include/i.test(unit.text);
  const listed = mayList ? listedNames(parseTree(unit.text).root) : [];
  const tracer = new UseTracer(model, blocks, unit.url, listed);
  const scope = "pipeline" in named ? tracer.query(named) : tracer.source(named);
  const plain = (uses?: Uses) => [...uses ?? []].sort().map((each) => JSON.parse(each));
  const fields = scope.names.map((name) => [name, plain(scope.field(name)?.value)]);
  const renames = "pipeline" in named ? [] : named.fields.filter((f) => isAtomic(f) && !f.e);
  return {
    fields: Object.fromEntries(fields),
    columns: Object.fromEntries(renames.map((field) => [nameOf(field), field.name])),
    rows: plain(scope.rows),
    named: plain(tracer.named),
  };
}
