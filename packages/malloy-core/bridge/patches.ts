// The one way to replace a method of Malloy's. `hashes.ts` fails the build if that method changes.

/** The order of the corrections that patch one method. Each wraps those that come before it. */
const STACKS: Record<string, string[] | undefined> = {
  buildDialectFieldList: ["exact-nests", "nest-rows"],
  // `string-agg` copies the filter that `unmatched-rows` gives an aggregate.
  calculateSymmetricAggregates: ["unmatched-rows", "joined-count", "string-agg", "nest-rows"],
  expandFields: ["nested-index", "result-fields"],
  exprToSQL: ["measure-rewrites", "negative-numbers", "parentheses", "group-sets", "null-order"],
  // `empty-totals` adds columns even where `group-sets` does not call Malloy's method.
  generateDepthNFields: ["group-sets", "empty-totals"],
  generateSQLHavingLimit: ["null-order", "group-sets", "having"],
  // `having` hides some of a level's conditions from what it wraps.
  generateStage0Fields: ["empty-totals", "having"],
  getPropsExpression: [
    "macros",
    "parentheses",
    "string-functions",
    "unknown-aggregates",
    "window-defaults",
    "concat-casts",
    "number-types",
  ],
  getResultStructDef: ["exact-nests", "nest-rows"],
  refineFrom: ["refined-order", "number-types"],
  withParameters: ["bound-arguments", "number-types"],
};

// deno-lint-ignore no-explicit-any -- Malloy's declarations give a private method no type.
type Method = (...all: any[]) => any;
type Instance<Target> = Target extends { prototype: infer Each } ? Each : Target;
type MethodOf<Owner, Name> = Name extends keyof Owner
  ? Owner[Name] extends Method ? Owner[Name] : Method
  : Method;
/** Is given the method that it replaces, bound to `this`, and then that method's arguments. */
type Replacement<Owner, Replaced extends Method> = (
  this: Owner,
  replaced: Replaced,
  ...all: Parameters<Replaced>
) => ReturnType<Replaced>;

interface Patched {
  /** A prototype, or a module's exports. */
  owner: Record<string, Method>;
  method: string;
  original: Method;
  /** By the name of their correction. */
  replacements: Map<string, Method>;
}

export const patched: Patched[] = [];
let suspended: string | null = null;
let amending = true;
const applied = new Set<string>();

function attach(name: string, owner: Patched["owner"], method: string, replacement: Method) {
  let stack = patched.find((each) => each.owner === owner && each.method === method);
  if (!stack) {
    patched.push(stack = { owner, method, original: owner[method], replacements: new Map() });
  }
  const names = [...stack.replacements.keys(), name];
  const order = names.length > 1 ? STACKS[method] ?? [] : names;
  if (stack.replacements.has(name) || !names.every((each) => order.includes(each))) {
    throw new Error(`${names.join(" and ")} patch ${method}. List each once in patches.ts.`);
  }
  stack.replacements.set(name, replacement);
  owner[method] = order.reduce((inner, each) => {
    const outer = stack.replacements.get(each);
    return !outer ? inner : function (this: unknown, ...all: unknown[]) {
      if (each !== suspended) return outer.call(this, inner.bind(this), ...all);
      return new.target ? Reflect.construct(inner, all) : inner.apply(this, all);
    };
  }, stack.original);
  return stack.original;
}

/** Name a correction. The name switches it off, and is shown when Malloy's code changes. */
export const correction = (name: string) => ({
  /** Replace a method of a class, or a function of a module. Returns Malloy's own. */
  patch<Target extends object, Name extends string>(
    target: Target,
    method: Name,
    replacement: Replacement<Instance<Target>, MethodOf<Instance<Target>, Name>>,
  ) {
    const owner = Reflect.get(target, "prototype") ?? target;
    return attach(name, owner as Patched["owner"], method, replacement) as MethodOf<
      Instance<Target>,
      Name
    >;
  },

  /** For the parts of a correction that are outside its patches, as in a dialect. */
  isActive: () => name !== suspended,

  /**
   * `isActive` for an amendment: a correction that is newer than the marks of format 2, whose
   * fingerprints hash the SQL without it. Ask only where the SQL would change, since the query is
   * then compiled a second time.
   */
  amends() {
    if (!amending || name === suspended) return false;
    applied.add(name);
    return true;
  },
});

export type Patch = ReturnType<typeof correction>["patch"];

/** Tests switch a correction off, to show that Malloy still needs it. */
export function suspend(name: string | null) {
  suspended = name;
  return {};
}

/** Run `work` with the amendments on or off, and add to its reply those that were applied. */
export function withAmendments(on: boolean, work: () => object): object {
  amending = on;
  applied.clear();
  return { ...work(), amendments: [...applied] };
}

/** Edit the SQL that Malloy wrote. A `$` in the replacement is plain text. */
export function replaceIn(
  sql: string,
  pattern: RegExp,
  replacement: string | ((...groups: string[]) => string),
) {
  if (sql.search(pattern) < 0) {
    throw new Error(`A correction to Malloy found no ${pattern} in ${sql}. Please report this.`);
  }
  return sql.replace(pattern, typeof replacement === "string" ? () => replacement : replacement);
}

/** Run `work`, and edit the SQL of each stage that it adds. */
export function editingStages<Result>(
  stages: { addStage(sql: string): string },
  edit: (sql: string) => string,
  work: () => Result,
) {
  const { addStage } = stages;
  stages.addStage = (sql) => addStage.call(stages, edit(sql));
  try {
    return work();
  } finally {
    stages.addStage = addStage;
  }
}
