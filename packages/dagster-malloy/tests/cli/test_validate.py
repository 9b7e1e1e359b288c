import pytest

MODEL = '''
    query: by_user is orders -> { group_by: user_id; aggregate: revenue; nest: d is { group_by: placed } }
    query: dates is by_user -> { group_by: d.placed }
    query: named is duckdb.table('by_user') -> { select: revenue }
    query: in_sql is duckdb.sql("""SELECT revenue FROM main.by_user""") -> { select: * }
    #(dagster) materialize=snapshot merge_key=id
    query: history is users -> { select: * }
    query: closed is duckdb.table('history') -> { where: valid_to is not null; select: name }
    #(dagster) partition_by=placed unique=placed
    query: daily is orders -> { where: placed >= $PARTITION_START; group_by: placed }
    query: check_daily is daily -> { where: placed < $PARTITION_START; select: * }
'''
GIVENS = "    ##! experimental.givens\n    given: PARTITION_START :: date"


def test_it_works_where_no_table_of_ours_exists_and_builds_none(shop, on_shop):
    shop.write(GIVENS + MODEL)
    code, totals, error = on_shop("validate")
    assert (code, error) == (0, "")
    assert totals.endswith("9 assets and 2 checks are valid.\n")
    assert set(shop.tables()) == {"users", "orders"}


def test_readers_are_checked_against_the_code_and_not_the_old_table(shop, on_shop):
    shop.write(GIVENS + MODEL)
    on_shop("build")
    shop.write(GIVENS + MODEL.replace("aggregate: revenue", "aggregate: income is revenue"))
    code, totals, error = on_shop("validate")
    assert (code, totals.endswith("Found 2 faults.\n")) == (1, True)
    assert ("m.malloy:11:" in error, "m.malloy:12:" in error) == (True, True)


def test_each_fault_is_reported_once(shop, on_shop):
    shop.write("""
        #(dagster) materialize=none
        query: shared is orders -> { group_by: usr_id }
        query: a is shared -> { select: * }
        query: b is shared -> { select: * }
        query: c is a -> { select: * }
        run: users -> { select: nme }
    """)
    code, totals, error = on_shop("validate")
    assert (code, totals.endswith("Found 2 faults.\n")) == (1, True)
    assert (error.count("m.malloy:8:"), error.count("m.malloy:12:")) == (1, 1)
    assert "Skipped m/c" in error


@pytest.mark.parametrize(
    "tags",
    [
        "refresh=incremental watermark=amont",
        "refresh=incremental merge_key=amont",
        "materialize=snapshot merge_key=id ignore=[amont]",
        "partition_by=amont",
        "cluster_by=[amont]",
        "indexes=[amont]",
        "unique=amont",
        "between { amont=[0, 1] }",
        'references { id="orders.amont" }',
        "columns { id=number amont=number }",
    ],
)
def test_a_column_that_a_tag_names_must_exist(shop, on_shop, tags):
    shop.write(f"#(dagster) {tags}\nquery: q is orders -> {{ select: id, amount }}")
    code, totals, error = on_shop("validate")
    assert (code, totals.endswith("Found 1 fault.\n")) == (1, True)
    assert 'Did you mean "amount"?' in error


def test_sql_that_only_the_database_can_refuse_is_found(shop, on_shop):
    shop.write("query: q is users -> { select: n is no_such_function!number(id) }")
    code, _, error = on_shop("validate")
    assert (code, 'm.malloy:7: "q"' in error, "no_such_function" in error) == (1, True, True)


def test_a_fault_is_found_in_a_model_that_waits_for_a_missing_table(shop, on_shop):
    shop.write("""
        query: a is users -> { select: name }
        #(dagster) deps=["m/a"]
        query: b is users -> { select: nme }
    """)
    assert on_shop("validate")[0] == 1


def test_assets_limits_it_to_them_and_what_is_upstream(shop, on_shop):
    shop.write(GIVENS + MODEL + "    query: bad is users -> { select: nme }")
    assert on_shop("validate", "--assets", "dates")[0] == 0
    assert on_shop("validate", "--assets", "bad")[0] == 1


def test_a_table_that_a_build_may_not_replace_is_a_fault(shop, on_shop):
    query = "query: history is users -> { select: * }"
    shop.write(f"#(dagster) materialize=snapshot merge_key=id\n{query}")
    on_shop("build")
    names = "query: names is users -> { select: name }"
    shop.run(shop.load(f"#(dagster) schema=main\n{names}", target_schema="other"))
    shop.write(f"{query}\n{names}")
    code, _, error = on_shop("validate")
    assert (code, "is a snapshot" in error, "--adopt m/names" in error) == (1, True, True)
    assert on_shop("validate", "--env", "ann")[0] == 0


def test_tables_that_are_not_adopted_yet_make_one_note(shop, on_shop):
    text = "\n".join(f"query: t{n} is users -> {{ select: name }}" for n in range(3))
    shop.sql("".join(f"CREATE TABLE t{n} AS SELECT 'theirs' AS name;" for n in range(3)))
    shop.write(text)
    code, _, note = on_shop("validate")
    assert (code, note.count("\n"), note.count("--adopt")) == (0, 1, 1)
    assert note.startswith("Note: 3 tables that dagster-malloy did not create")
    shop.write(f"#(dagster) columns {{ name=number }}\n{text}")
    assert "Found 1 fault." in on_shop("validate")[1]


@pytest.mark.parametrize(
    "reader",
    [
        "query: b is duckdb.table('their_view') -> { select: amount }\nquery: c is b -> { select: * }",
        "source: theirs is duckdb.table('their_view') extend { dimension: twice is amount * 2 }",
        "#(dagster) unique=amount\nquery: b is duckdb.table('their_view') -> { select: * }",
        "query: check_amounts is duckdb.table('their_view') -> { where: amount < 0; select: id }",
        "run: duckdb.table('their_view') -> { select: amount }",
    ],
    ids=["table", "source", "tag", "check", "run"],
)
def test_a_column_that_a_users_view_will_show_after_the_build_is_no_fault(shop, on_shop, reader):
    table = "query: a is duckdb.table('orders') -> { select: id }\n"
    shop.write(table)
    on_shop("build")
    shop.sql("CREATE VIEW their_view AS SELECT * FROM a")
    shop.write(table + reader)
    assert on_shop("validate")[0] == 1

    shop.write(table.replace("id", "id, amount") + reader)
    code, totals, note = on_shop("validate")
    assert (code, "only a build can judge" in totals) == (0, True)
    assert "depends on the new columns of `a`" in note
    assert on_shop("build")[0] == 0


def test_a_fault_elsewhere_is_not_the_only_cause_given_for_a_skipped_model(shop, on_shop):
    shop.write("query: a is duckdb.table('orders') -> { select: id }")
    on_shop("build")
    shop.sql("CREATE VIEW their_view AS SELECT * FROM a")
    shop.write("""
        query: a is duckdb.table('orders') -> { select: id, amount }
        query: b is duckdb.table('their_view') -> { select: amount }
        query: c is b -> { select: * }
        query: d is users -> { select: nme }
    """)
    code, *printed = on_shop("validate")
    assert (code, "or something upstream is unknown" in "".join(printed)) == (1, True)
