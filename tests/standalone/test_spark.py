"""The manual's recipe, and an agent from its folder, on a real local Spark."""

import asyncio
import os
import re
import shutil
import sys
from importlib.util import find_spec

import pytest

from tests.standin.models import calls, text_of
from tests.standin.workspace import refuse
from tests.support.machine import REPOSITORY, need
from tests.support.projects import write

pytestmark = [pytest.mark.spark, pytest.mark.timeout(600)]

MANUAL = (REPOSITORY / "docs/batch.md").read_text()
RECIPE = re.search(r"(?s)\n## Spark.*?```python\n(.*?)```", MANUAL)
DRIVER = """
import shutil
import pandas as pd
import pydantic
from pyspark.sql import SparkSession
from appkit import load_agent, run_batch_sync

local = {"driver.bindAddress": "127.0.0.1", "driver.host": "127.0.0.1", "ui.enabled": "false"}
builder = SparkSession.builder.master("local[2]")
spark = builder.config(map={f"spark.{key}": value for key, value in local.items()}).getOrCreate()
texts = [None, "refused", "undated", *(f"Vendor {n}" for n in range(3, 200))]
documents = spark.createDataFrame([*enumerate(texts)], "id long, text string").repartition(5)

for row in sorted(invoices_in(documents).collect()):
    print(tuple(row))
print(sorted(invoices_in(documents.where("id < 2")).select("id", "total").collect()))

class InvoiceModel(pydantic.BaseModel):
    vendor: str
    total: Decimal
    due: date | None

odd = ["12.345", "25000000000", "1e999999", "1e-999999", "1e40", "NaN", "1.100", "1e3"]
totals = spark.createDataFrame([*enumerate(f"={n}" for n in odd)], "id long, text string")
for output in Invoice, InvoiceModel:
    extractor = create_agent(instructions="", output=output, model="databricks-gpt-oss-120b")
    print(*("error" if row.error else row.total for row in sorted(invoices_in(totals).collect())))

extractor = create_agent(instructions="", output=Invoice, model="system.ai.locked")
try:
    invoices_in(documents).collect()
except Exception as error:
    print("The batch stopped" in str(error) and "Not with this key." in str(error))

extractor = load_agent("project/server/agents/invoices", default_model="databricks-gpt-oss-120b")

def vendors(frames):
    for frame in frames:
        results = run_batch_sync(extractor, frame["text"])
        yield pd.DataFrame({"vendor": [result.output.vendor for result in results]})

planned = documents.where("id > 197").mapInPandas(vendors, "vendor string")
shutil.rmtree("project")  # as on a worker, which never had it
print(sorted(row.vendor for row in planned.collect()))
spark.stop()
"""


def extracting(body):
    text = text_of(body["messages"][-1])
    if text == "refused":
        return refuse(400, "BAD_REQUEST", "Not this one.")
    if body.get("model") == "system.ai.locked":
        return refuse(401, "UNAUTHENTICATED", "Not with this key.")
    if (asked := text_of(body["messages"][1])).startswith("="):
        return calls(("final_answer", {"vendor": "Odd", "total": asked[1:], "due": "0001-01-01"}))
    due = None if text == "undated" else "2027-03-15"
    return calls(("final_answer", {"vendor": text, "total": 1250.1, "due": due}))


async def test_typed_output_becomes_columns(workspace, models, tmp_path):
    need("java")
    assert find_spec("pyspark"), "Run this with `make test-spark`, which installs pyspark."
    models.otherwise = extracting
    shutil.copytree(REPOSITORY / "server", tmp_path / "project/server")
    write(tmp_path, {"job.py": RECIPE[1] + DRIVER})
    settings = {"PYSPARK_PYTHON": sys.executable, "SPARK_LOCAL_IP": "127.0.0.1"}

    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "job.py"),
        env=os.environ | settings,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.PIPE,
    )
    out, log = await process.communicate()

    assert process.returncode == 0, log.decode()
    empty, refused, undated, *rest = out.decode().splitlines()
    *rows, all_failed, odd, odd_with_pydantic, stopped, loaded = rest
    assert empty == "(0, None, None, None, 'The row is empty.')"
    assert odd == odd_with_pydantic == "error " * 6 + "1.10 1000.00"
    assert stopped == "True"
    assert refused.startswith("(1, None, None, None, ") and "Not this one." in refused
    assert undated == "(2, 'undated', Decimal('1250.10'), None, None)"
    rest = "Decimal('1250.10'), datetime.date(2027, 3, 15), None"
    assert rows == [f"({n}, 'Vendor {n}', {rest})" for n in range(3, 200)]
    assert all_failed == "[Row(id=0, total=None), Row(id=1, total=None)]"
    assert loaded == "['Vendor 198', 'Vendor 199']"
