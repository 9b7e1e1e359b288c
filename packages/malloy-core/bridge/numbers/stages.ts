// Notes the database's type of each number in a stage's result, as Malloy translates the stage.
import { expressionIsAnalytic } from "@malloydata/malloy";
import { onCall } from "../corrections/calls.ts";
import { unmarked } from "../expressions.ts";
import {
  ExprAggregateFunction,
  ExprMulDiv,
  GivenReference,
  type ir,
  QuerySegmentBuilder,
  ReferenceView,
} from "../internals.ts";
import { correction } from "../patches.ts";
import { Inference, WINDOW_SUMS } from "./inference.ts";
import { addOperand, numberTypeOf, setNumberType } from "./types.ts";

const { patch } = correction("number-types");

function scopeOf(stage: ir.QuerySegment, source: ir.SourceDef) {
  return { ...source, fields: [...stage.extendSource ?? [], ...source.fields] };
}

function noteTypes(stage: ir.QuerySegment, source: ir.SourceDef) {
  const scope = scopeOf(stage, source);
  const inference = new Inference(source.dialect, stage.outputStruct);
  // A calculation may name a field of the result that is listed after it.
  const rank = (field: ir.QueryFieldDef) =>
    Number("expressionType" in field && expressionIsAnalytic(field.expressionType));
  const fields = [...stage.queryFields.entries()].sort(([, a], [, b]) => rank(a) - rank(b));
  for (const [index, field] of fields) {
    if (field.type === "turtle") continue;
    const type = field.type === "fieldref"
      ? inference.path(field.path, scope)
      : inference.field(field, scope);
    setNumberType(stage.outputStruct.fields[index], type);
  }
  for (const condition of [...stage.filterList ?? [], ...source.filterList ?? []]) {
    inference.expression(condition, scope);
  }
}

/** Notes the types anew in each of the views or nests among the fields. */
export function noteViews(fields: (ir.FieldDef | ir.QueryFieldDef)[], source: ir.SourceDef) {
  for (const view of fields) {
    if (view.type !== "turtle") continue;
    view.pipeline.forEach((stage, index) => {
      if (!("queryFields" in stage)) return;
      const input = view.pipeline[index - 1]?.outputStruct ?? source;
      noteViews(stage.queryFields, scopeOf(stage, input));
      noteTypes(stage, input);
    });
  }
}

patch(QuerySegmentBuilder, "refineFrom", function (finish, from, stage) {
  finish(from, stage);
  noteTypes(stage, Reflect.get(this.inputFS, "fromSource"));
  // Malloy describes the result anew for the next stage, without these types.
  const describe = this.resultFS.structDef.bind(this.resultFS);
  const types = stage.outputStruct.fields.map(numberTypeOf);
  this.resultFS.structDef = () => {
    const result = describe();
    result.fields.forEach((field, index) => setNumberType(field, types[index]));
    return result;
  };
});

// In `orders -> revenue`, a field is a whole stage, and the result has the source's own field.
patch(ReferenceView, "_pipelineComp", function (translateView, space, options) {
  const view = translateView(space, options);
  const [stage] = view.pipeline;
  if (stage?.type === "reduce" && !stage.referencedAt) {
    stage.outputStruct.fields = stage.outputStruct.fields.map((field) => ({ ...field }));
    noteTypes(stage, space.structDef());
  }
  return view;
});

patch(ExprAggregateFunction, "computeExpression", function (translateAggregate, space) {
  const aggregate = translateAggregate(space);
  if (aggregate.value.node === "aggregate") addOperand(aggregate.value);
  return aggregate;
});

patch(ExprMulDiv, "computeExpression", function (translateProduct, space) {
  const product = translateProduct(space);
  if (product.value.node === "%") addOperand(product.value);
  return product;
});

onCall(patch, new RegExp(`${WINDOW_SUMS.source}|^(div|trunc)$`), (call) => addOperand(call));

// A given is bound before whatever names it is translated, so it has the type of its value.
patch(GivenReference, "computeExpression", function (translateGiven, space) {
  const given = translateGiven(space);
  const { value: node } = given;
  const bound = node.node === "given" && this.document()!.documentGivens.get(node.id)!.default;
  if (bound) Object.assign(node, { bound: unmarked(bound) });
  return given;
});
