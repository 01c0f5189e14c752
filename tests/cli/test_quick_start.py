"""What makes starting quick: little is loaded, and plain headers skip the YAML parser."""

import subprocess
import sys

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st
from ruamel.yaml import YAML

from appkit.registry.frontmatter import read_plain_yaml

PIECES = [*"aN1 \t\n:#,[]{}'\"\\&*!|>%@`-?~.é\x85\u2028\ufeff🙂", ": ", " #", "  ", "---"]
PIECES += ["true", "Null", "yes", "off", "NaN", "inf", "e3", "2024-01-01", "word", "two words"]
TEXTS = st.lists(st.sampled_from(PIECES), max_size=3).map("".join)
FORMS = st.sampled_from(["{}", "a{}", "a{}b", '"{}"', "'{}'", "[{}]", "[a, b{}]"])
KEYS = st.sampled_from(["name", "description", "allowed-tools", "a.b", "on", "True", "null"])
LINES = st.builds(lambda key, form, text: f"{key}: {form.format(text)}", KEYS, FORMS, TEXTS)
SECTIONS = st.builds(
    "{}:\n  {}\n{}a: b".format, KEYS, LINES, st.sampled_from(["", " ", "  ", "   "])
)


@seed(1)
@settings(max_examples=1000, deadline=None, database=None)
@given(st.lists(LINES | SECTIONS, min_size=1, max_size=2).map("\n".join))
def test_a_plain_header_reads_as_yaml_does(header):
    if (fields := read_plain_yaml(header)) is not None:
        assert fields == YAML(typ="safe", pure=True).load(header)


def test_a_usual_header_is_plain():
    header = (
        "name: pdf\ndescription: Fill forms, e.g. C# ones.\n\nlicense: 'MIT'\ntools: [a, b.c]\n"
    )

    assert read_plain_yaml(header) == {
        "name": "pdf",
        "description": "Fill forms, e.g. C# ones.",
        "license": "MIT",
        "tools": ["a", "b.c"],
    }


@pytest.mark.parametrize(
    ("arguments", "unwanted"),
    [
        (["--help"], {"aiohttp", "asyncio", "structlog"}),
        (["serve", "--help"], {"prometheus_client", "ruamel.yaml", "appkit.cli.chat", "mcp"}),
    ],
)
def test_a_command_loads_only_what_it_needs(arguments, unwanted):
    command = [sys.executable, "-v", "-m", "appkit", *arguments]

    done = subprocess.run(command, capture_output=True, text=True, check=True)

    loaded = {
        line.split("'")[1] for line in done.stderr.splitlines() if line.startswith("import '")
    }
    assert "Usage: appkit" in done.stdout
    assert "click" in loaded and not loaded & unwanted
