// Everything that reaches past Malloy's public API.
import { BailErrorStrategy, type ParserRuleContext, type Token } from "antlr4ts";
import { PredictionMode } from "antlr4ts/atn/PredictionMode.js";
import type * as ir from "malloy-internal/model/malloy_types.js";
import parsing from "malloy-internal/lang/run-malloy-parser.js";
import namespaces from "malloy-internal/lang/ast/types/global-name-space.js";
import references from "malloy-internal/model/field_instance.js";
import text from "malloy-internal/model/utils.js";
import { Document } from "malloy-internal/lang/ast/types/malloy-element.js";
import { BaseMessageLogger, type LogMessage } from "malloy-internal/lang/parse-log.js";
import { getSourceInfo } from "malloy-internal/lang/utils.js";
import { correction } from "./patches.ts";

export type { ir, LogMessage };
export { namespaces, references, text };
export * as grammar from "malloy-internal/lang/lib/Malloy/MalloyParser.js";
export { SQLString } from "malloy-internal/lang/ast/sql-elements/sql-string.js";
export {
  FieldInstanceField,
  FieldInstanceResult,
  FieldInstanceResultRoot,
} from "malloy-internal/model/field_instance.js";
export type { JoinInstance } from "malloy-internal/model/join_instance.js";
export { type QueryField, QueryStruct } from "malloy-internal/model/query_node.js";
export type { ModelRootInterface } from "malloy-internal/model/query_node.js";
export { makeQueryModel } from "malloy-internal/model/query_model_impl.js";
export { StageWriter } from "malloy-internal/model/stage_writer.js";
export { QueryQuery } from "malloy-internal/model/query_query.js";
export { FilterCompilers, TemporalFilterCompiler } from "malloy-internal/model/filter_compilers.js";
export { getDialect } from "malloy-internal/dialect/dialect_map.js";
export { ExprAggregateFunction } from "malloy-internal/lang/ast/expressions/expr-aggregate-function.js";
export { ExpressionDef } from "malloy-internal/lang/ast/types/expression-def.js";
export { ExprFunc } from "malloy-internal/lang/ast/expressions/expr-func.js";
export { ExprMulDiv } from "malloy-internal/lang/ast/expressions/expr-mul-div.js";
export { ExprUngroup } from "malloy-internal/lang/ast/expressions/expr-ungroup.js";
export { GivenReference } from "malloy-internal/lang/ast/expressions/expr-given.js";
export { ExpressionJoin } from "malloy-internal/lang/ast/source-properties/join.js";
export { ReferenceView } from "malloy-internal/lang/ast/view-elements/reference-view.js";
export { QueryOperationSpace } from "malloy-internal/lang/ast/field-space/query-spaces.js";
export { NamedSource } from "malloy-internal/lang/ast/source-elements/named-source.js";
export { DefineSource } from "malloy-internal/lang/ast/statements/define-source.js";
export { RefinedSource } from "malloy-internal/lang/ast/source-elements/refined-source.js";
export { PrimaryKey } from "malloy-internal/lang/ast/source-properties/primary-key.js";
export { QuerySegmentBuilder } from "malloy-internal/lang/ast/query-builders/reduce-builder.js";
export { IndexBuilder } from "malloy-internal/lang/ast/query-builders/index-builder.js";
export { parsePrefix } from "malloy-internal/lang/annotation-prefix.js";
export {
  getAnnotationText,
  getPlainString,
  getShortString,
  idToStr,
} from "malloy-internal/lang/parse-utils.js";
export {
  evaluateInlineGivens,
  resolveSuppliedGivens,
} from "malloy-internal/model/given_binding.js";

// ANTLR's SLL prediction is far faster than full LL, and where it accepts a text it gives the same
// tree. Malloy's own parser gets what SLL rejects, and so words every syntax error.
correction("fast-parser").patch(parsing, "runMalloyParser", (parseInFull, ...all) => {
  const [code, sourceURL, sourceInfo] = all;
  const { parser, tokenStream, inputStream } = parsing.makeMalloyParser(code);
  parser.removeErrorListeners();
  parser.errorHandler = new BailErrorStrategy();
  parser.interpreter.setPredictionMode(PredictionMode.SLL);
  try {
    const root = parser.malloyDocument();
    const malloyVersion = "4.0.0";
    return { root, tokenStream, sourceStream: inputStream, sourceInfo, sourceURL, malloyVersion };
  } catch {
    return parseInFull(...all);
  }
});

// Malloy rebuilds its immutable table of functions for each document, and we make many documents.
let functions: unknown;
correction("shared-functions").patch(namespaces, "GlobalNameSpace", (GlobalNameSpace) => {
  return functions ??= Reflect.construct(GlobalNameSpace, []);
});

// We bind a given where it is declared, so a query need not import it for it to have a value.
// A given with no value is still reported when its SQL is written.
correction("bound-givens").patch(Document, "checkQueryGivenSatisfiability", () => {});

export function tokenize(code: string): Token[] {
  const { tokenStream } = parsing.makeMalloyParser(code);
  tokenStream.fill();
  return tokenStream.getTokens();
}

export function parseTree(code: string): { root: ParserRuleContext; errors: LogMessage[] } {
  const logger = new BaseMessageLogger(null);
  const { root } = parsing.runMalloyParser(code, "file", getSourceInfo(code), logger);
  return { root: root as ParserRuleContext, errors: logger.getLog() };
}
