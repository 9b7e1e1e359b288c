"""A rollup is the planner's aggregation, stored. A stage that it covers reads that instead."""
