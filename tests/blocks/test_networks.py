"""Every official template's network. `python scripts/network_table.py` writes the table that these check."""

import network_table
import pytest
from zoo import ZOO

PAGE = network_table.PAGE.read_text()


@pytest.mark.parametrize("key", ZOO)
def test_each_network_does_what_the_docs_say(key):
    assert network_table.row(key) in PAGE.splitlines()


def test_nine_templates_in_ten_get_both_levers():
    lines = {line.split(" | ")[0].removeprefix("| "): line for line in PAGE.splitlines()}
    rows = {key: lines[architecture.title] for key, architecture in ZOO.items()}
    served, runnable, _ = network_table.summary(rows)
    assert served >= 0.9 * runnable and network_table.sentence(rows) in PAGE
