import { nameOf } from "./expressions.ts";
import type { ir, LogMessage } from "./internals.ts";

/** A fault in the user's text. Lines and columns count from 1. */
export interface Problem {
  message: string;
  code?: string;
  unit?: string;
  line?: number;
  column?: number;
}

/** Thrown by a dialect for what its database cannot compute. The message reaches the user. */
export class Refusal extends Error {}

export function problemOf({ message, code, at }: Partial<LogMessage>): Problem {
  const start = at?.range.start;
  return {
    message: message ?? "",
    code,
    unit: at?.url,
    line: start && start.line + 1,
    column: start && start.character + 1,
  };
}

/** Suggests `join.name` for an unknown name, if one of these sources has it only in a join. */
export function withJoinedField(problem: Problem, sources: ir.NamedModelObject[]): Problem {
  const name = /^'(.+)' is not defined$/.exec(problem.message)?.[1];
  const fieldsOf = (each?: object) => (each as ir.SourceDef | undefined)?.fields ?? [];
  const has = (each: object) =>
    fieldsOf(each).some((field) => nameOf(field) === name && !field.accessModifier);
  const join = sources.filter((each) => !has(each)).flatMap(fieldsOf).find(has);
  if (!join) return problem;
  const message = `${problem.message}. Did you mean "${nameOf(join)}.${name}"?`;
  return { ...problem, message };
}
