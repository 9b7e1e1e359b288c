// Reads the parts of Malloy's parse tree.
import { ParserRuleContext, type Token } from "antlr4ts";
import { getPlainString, getShortString, grammar as g, idToStr } from "./internals.ts";
import { EMBEDDED_QUERY } from "./tracing/traces.ts";

export type Node = ParserRuleContext;
export type Note = g.AnnotationContext | g.DocAnnotationContext;
type Span = [start: number, end: number];

export const spanOf = (node: Node): Span => [node.start.startIndex, node.stop!.stopIndex + 1];
export const placeOf = (token: Token) => ({
  line: token.line,
  column: token.charPositionInLine + 1,
});
export const rulesIn = (node: Node) =>
  (node.children ?? []).filter((child): child is Node => child instanceof ParserRuleContext);

export const isNote = (token: Token) =>
  g.MalloyParser.VOCABULARY.getSymbolicName(token.type)?.includes("ANNOTATION");

export function unwrap(expression: g.SqExprContext): g.SqExprContext {
  while (expression instanceof g.SQParensContext) expression = expression.sqExpr();
  return expression;
}

/** The name, table or SQL block that an expression starts from. */
export function headOf(expression: g.SqExprContext): g.SqExprContext {
  for (;;) {
    const inner = expression.tryGetRuleContext(0, g.SqExprContext);
    if (!inner) return expression;
    expression = inner;
  }
}

/** Whether a query stands between an expression and what it starts from. */
export function hasArrow(expression: g.SqExprContext | undefined): boolean {
  for (; expression; expression = expression.tryGetRuleContext(0, g.SqExprContext)) {
    if (expression instanceof g.SQArrowContext) return true;
  }
  return false;
}

/** The notes that stand before a definition's name or around its `is`. */
export function notesOn(node: Node): Note[] {
  const around = node.tryGetRuleContext(0, g.IsDefineContext)?.tags() ?? [];
  return [...node.getRuleContexts(g.TagsContext), ...around].flatMap((tags) => tags.annotation());
}

/** A source's own `extend` blocks, in order. */
export function extensionsOf(expression: g.SqExprContext): g.ExplorePropertiesContext[] {
  const source = unwrap(expression);
  if (source instanceof g.SQIncludeContext || source instanceof g.SQTypedSourceContext) {
    return extensionsOf(source.sqExpr());
  }
  if (!(source instanceof g.SQExtendedSourceContext)) return [];
  return [...extensionsOf(source.sqExpr()), source.exploreProperties()];
}

/** What a source's rows come from: its expression without the `extend` and `include` blocks. */
export function baseOf(expression: g.SqExprContext): g.SqExprContext {
  const source = unwrap(expression);
  const adds = source instanceof g.SQIncludeContext || source instanceof g.SQTypedSourceContext ||
    source instanceof g.SQExtendedSourceContext;
  return adds ? baseOf(source.sqExpr()) : source;
}

/** The views that a source itself declares, with the notes that apply to each. */
export function viewsOf(source: g.SqExprContext): [g.ExploreQueryDefContext, Note[]][] {
  const lists = extensionsOf(source).flatMap((b) => b.getRuleContexts(g.DefExploreQueryContext));
  return lists.flatMap((list) =>
    list.subQueryDefList().exploreQueryDef().map((view): [typeof view, Note[]] => [
      view,
      [...notesOn(list), ...notesOn(view)],
    ])
  );
}

const under = (node: Node): Node[] => [node, ...rulesIn(node).flatMap(under)];
const joinsOne = (nodes: Node[]) =>
  nodes.filter((each) => each instanceof g.DefJoinOneContext)
    .flatMap((statement) => statement.joinList().joinDef()).map(joinOf);
const statementsOf = (source: g.SqExprContext) => extensionsOf(source).flatMap(rulesIn);

/** The `primary_key:` and the `join_one:` joins that a source or query itself declares. */
export function keysOf(expression: g.SqExprContext) {
  const statements = statementsOf(expression);
  const key = statements.findLast((each) => each instanceof g.DefExplorePrimaryKeyContext);
  const joins = [...joinsOne(statements.flatMap(rulesIn)), ...joinsInStages(expression)];
  return {
    primary_key: key && idToStr(key.fieldName().id()),
    // A check is named for its join, so of several with one name the last has it.
    joins_one: joins.filter((join) => joins.find(({ name }) => name === join.name) === join),
  };
}

/** The joins on each side of each arrow, from the last arrow to the first. */
function joinsInStages(expression: g.SqExprContext): ReturnType<typeof joinOf>[] {
  const before = expression.tryGetRuleContext(0, g.SqExprContext);
  if (!before) return [];
  if (!(expression instanceof g.SQArrowContext)) return joinsInStages(before);
  const stage = expression.segExpr();
  const added = (stage instanceof g.SegOpsContext ? stage.queryProperties().queryStatement() : [])
    .flatMap(rulesIn)
    .filter((each) =>
      each instanceof g.QueryExtendContext || each instanceof g.QueryJoinStatementContext
    );
  const declared = (node: Node): Node[] =>
    node instanceof g.JoinStatementContext ? [node] : rulesIn(node).flatMap(declared);
  // What the stage defines is not a field of the rows before the arrow.
  const local = added.flatMap(under)
    .filter((each) => each instanceof g.FieldNameDefContext || each instanceof g.JoinNameDefContext)
    .map((each) => idToStr(each.id()));
  const joins = [
    ...joinsOne(added.flatMap(declared))
      .filter(({ keys }) => !keys.some(({ path }) => local.includes(path[0]))),
    ...joinsOne(statementsOf(before).flatMap(rulesIn)),
  ];
  return [...joins.map((join) => ({ ...join, source: spanOf(before) })), ...joinsInStages(before)];
}

/** `malloy_core.project.manifest.Join`. */
function joinOf(join: g.JoinDefContext) {
  const from = join.getRuleContext(0, g.JoinFromContext);
  const name = idToStr(from.joinNameDef().id());
  const direction = join.tryGetRuleContext(0, g.MatrixOperationContext);
  const pathsIn = (node: Node): g.FieldPathContext[] =>
    node instanceof g.FieldPathContext ? [node] : rulesIn(node).flatMap(pathsIn);
  const keys = rulesIn(join).filter((part) => part !== from).flatMap(pathsIn)
    .map((path) => ({ span: spanOf(path), path: path.fieldName().map((f) => idToStr(f.id())) }))
    .filter(({ path }) => path[0] !== name);
  return {
    name,
    span: [spanOf(from)[0], spanOf(join)[1]],
    direction: direction && spanOf(direction),
    keys,
  };
}

/** A block's SQL, with the place in the file of each of its characters, and of its end. */
export function sqlOf(block: g.SqlSourceContext) {
  const [short, long] = [block.shortString(), block.sqlString()];
  if (short) {
    let offset = short.start.startIndex + 1;
    const written = short.text.slice(1, -1).match(/\\u.{4}|\\.|./gsu) ?? [];
    const offsets = [offset, ...written.map((character) => offset += [...character].length)];
    return { sql: getShortString(short), offsets };
  }
  const [characters, offsets] = [[] as string[], [] as number[]];
  const add = (token: Token, ending: number, then: string) => {
    [...[...token.text!].slice(0, -ending), ...then].forEach((character, index) => {
      characters.push(character);
      offsets.push(token.startIndex + index);
    });
  };
  for (const part of long!.sqlInterpolation()) add(part.OPEN_CODE().symbol, 2, EMBEDDED_QUERY);
  add(long!.SQL_END().symbol, 3, " ");
  return { sql: characters.join(""), offsets };
}

/** Every name, table and SQL block under a node. */
export function usesIn(root: Node, head?: Node) {
  const references = [], tables = [], blocks = [], connections = new Set<string>();
  const pending = [root];
  for (let node; (node = pending.pop());) {
    for (const child of rulesIn(node).reverse()) pending.push(child);
    const id = node instanceof g.SQIDContext || node instanceof g.UserTypeNameContext
      ? node.id()
      : node instanceof g.JoinFromContext && !node.isExplore()
      ? node.joinNameDef().id()
      : undefined;
    if (id) {
      let user = node.parent;
      while (user instanceof g.SQParensContext) user = user.parent;
      references.push({
        name: idToStr(id),
        ...placeOf(id.start),
        span: spanOf(id),
        starts: node === head,
        refined: user instanceof g.SQRefinedQueryContext,
        piped: user instanceof g.SQArrowContext,
      });
    } else if (node instanceof g.ExprGivenRefContext || node instanceof g.ExprInGivenContext) {
      const { text, symbol } = node.GIVEN_REF();
      const span = [symbol.startIndex, symbol.stopIndex + 1];
      references.push({ name: text.slice(1), ...placeOf(symbol), span });
    } else if (node instanceof g.ConnectionIdContext) {
      connections.add(idToStr(node.id()));
    } else if (node instanceof g.ExploreTableContext) {
      const connection = idToStr(node.connectionId().id());
      const path = getPlainString(node.tablePath())[0];
      tables.push({ connection, path, line: node.start.line, span: spanOf(node.tablePath()) });
    } else if (node instanceof g.SqlSourceContext) {
      const connection = idToStr(node.connectionId().id());
      blocks.push({ connection, line: node.start.line, ...sqlOf(node) });
    }
  }
  return { references, tables, blocks, connections: [...connections] };
}
