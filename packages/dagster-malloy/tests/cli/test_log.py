def test_the_log_names_each_checks_asset_counts_the_rows_left_out_and_gives_a_place_once(
    shop, on_shop
):
    shop.sql("INSERT INTO orders VALUES (4, 1, 1, NULL), (5, 1, 1, NULL)")
    shop.write("""
        query: typo is orders -> { select: amont }
        #(dagster) unique=[id] between { amount=[50, 60] }
        query: copy is orders -> { select: id, amount }
        #(dagster) unique=[amont]
        query: unbuilt is typo -> { select: * }
    """)
    log = on_shop("build", "--model-checks")[2]
    assert "Passed primary_key on m/users" in log
    found = log.partition("between_amount on m/copy: 5 bad rows\n")[2].splitlines()
    assert found[3].strip() == "and 2 more"
    assert log.count("m.malloy:7") == 1
    run = shop.run(shop.load({}, execution_mode="warehouse"))
    assert "Checks not run: unique_amont on m/unbuilt." in run.error
