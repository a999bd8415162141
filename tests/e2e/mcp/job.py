"""An assistant's whole job, through the official MCP client.

Usage: job.py auto|legacy FOLDER (URL | COMMAND...). Leaves chart.png and report.xlsx in FOLDER.
"""

import asyncio
import base64
import io
import json
import os
import sys
import zipfile
from pathlib import Path

from mcp import Client, StdioServerParameters

SALES = (
    "\ufeffmonth,région,units\r\n"
    "2031-01,Nord,1200\r\n2031-02,Nord,1500\r\n2031-03,Nord,2100\r\n"
    "2031-01,Sud,900\r\n2031-02,Sud,700\r\n2031-03,Sud,1300\r\n"
)
CHART = """
sales.pivot(index="month", columns="région", values="units").plot.bar(rot=0, title="Units sold")
"""
WORKBOOK = """
import humanize
totals = sales.groupby("région").units.sum().to_frame()
totals["pretty"] = totals.units.map(humanize.intcomma)
totals.to_excel("rapport été.xlsx")
"""


async def work(client, folder, is_http):
    sandbox = {}

    async def call(tool, success=True, progress=None, **arguments):
        result = await client.call_tool(tool, {**sandbox, **arguments}, progress_callback=progress)
        fields = json.loads(result.content[0].text)
        assert (fields["success"], result.is_error) == (success, not success), fields
        images = result.content[1:]
        assert result.structured_content == (None if images else fields)
        return {**fields, "attached": images}

    async def run(code, **options):
        return await call("execute_python_code", code=code, **options)

    if is_http:
        await run("thrown_away = 1")
        assert "NameError" in (await run("thrown_away", success=False))["error"]
        sandbox["sandbox_id"] = (await call("create_sandbox"))["sandbox_id"]

    await call("write_file", path="données/sales.csv", content=SALES)
    loaded = await run("import pandas as pd\nsales = pd.read_csv('données/sales.csv')\nsales.shape")
    assert loaded["value"] == "(6, 3)"
    assert "Sud" in (await run("sales.tail(1)"))["value"]
    totals = await run("print(sales.groupby('région').units.sum().to_json())")
    assert totals["output"] == {"Nord": 4800, "Sud": 2900}

    version = (await run("import platform; print(platform.python_version())"))["output"]
    tools = {tool.name: tool for tool in (await client.list_tools()).tools}
    description = tools["execute_python_code"].description
    for fact in (f"Python {version}", "pandas", "throwaway" if is_http else "own sandbox"):
        assert fact in description, description

    messages = []

    async def progress(_done, _total, message):
        messages.append(message or "")

    await run("import time; print('halfway'); time.sleep(0.2)", progress=progress)
    assert "halfway" in "".join(messages), messages

    (chart,) = (await run(CHART))["attached"]
    assert chart.mime_type == "image/png"
    (folder / "chart.png").write_bytes(base64.b64decode(chart.data))

    assert "install_package" in (await run(WORKBOOK, success=False))["error"]
    installed = await call("install_package", package="humanize==4.9.0")
    assert (installed["output"]["status"], installed["exit_code"]) == ("success", 0)
    (made,) = (await run(WORKBOOK))["files"]
    assert made["path"] == "rapport été.xlsx"

    read = await call("read_file", path=made["path"])
    assert read["uri"] in [str(each.uri) for each in (await client.list_resources()).resources]
    (contents,) = (await client.read_resource(read["uri"])).contents
    assert contents.blob == read["content"]
    workbook = base64.b64decode(contents.blob)
    with zipfile.ZipFile(io.BytesIO(workbook)) as parts:
        assert any(b"4,800" in parts.read(name) for name in parts.namelist())
    (folder / "report.xlsx").write_bytes(workbook)
    await call("remove_sandbox")


async def main(mode, folder, target, *arguments):
    is_http = target.startswith("http://")
    command = StdioServerParameters(command=target, args=list(arguments), env=dict(os.environ))
    async with Client(target if is_http else command, mode=mode) as client:
        await work(client, Path(folder), is_http)
        print(client.protocol_version)


asyncio.run(main(*sys.argv[1:]))
