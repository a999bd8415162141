import json
import os
import runpy
import subprocess
import sys
from pathlib import Path
from string import Template
from types import SimpleNamespace

import pytest

import emberd

EXAMPLES = Path(__file__).parents[3] / "examples"
tool = SimpleNamespace(**runpy.run_path(str(EXAMPLES / "function_calling.py")))


@pytest.fixture
def session():
    with emberd.Client() as client, client.create_session() as session:
        yield session


def run(*command):
    return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)


def test_hello_describes_its_sandbox():
    with emberd.Client() as client:
        result = client.run((EXAMPLES / "hello.py").read_text())
    assert result.ok
    assert "folder     /sandbox" in result.stdout


def test_openai_tool_calls_are_answered_in_order(session):
    calls = [
        ("run_python", '{"code": "x = 21"}', "(no output)"),
        ("run_python", '{"code": "print(x); x * 2"}', "21\n42"),
        ("run_python", '{"code": "1 / 0"}', "ZeroDivisionError"),
        ("run_python", '{"code": "print(\'a\' * 9000)"}', "[1000 characters left out]"),
        ("run_python", '{"code": "import os; os._exit(3)"}', "variables are gone"),
        ("run_python", '{"code": "print(', "not JSON"),
        ("run_python", '{"source": "1"}', "`code` is a string"),
        ("run_python", '{"code": "\\ud800"}', "Nothing ran"),
        ("shell", "{}", "no tool 'shell'"),
    ]
    tool_calls = [
        {"id": f"call_{n}", "type": "function", "function": {"name": name, "arguments": arguments}}
        for n, (name, arguments, _) in enumerate(calls)
    ]
    replies = tool.answer_openai(session, {"role": "assistant", "tool_calls": tool_calls})
    assert [(it["role"], it["tool_call_id"]) for it in replies] == [
        ("tool", call["id"]) for call in tool_calls
    ]
    for reply, (_, _, expected) in zip(replies, calls):
        assert expected in reply["content"]
    assert tool.answer_openai(session, {"role": "assistant", "content": "Done."}) == []


def test_anthropic_tool_calls_are_answered_in_one_message(session):
    text = {"type": "text", "text": "Let me work it out."}
    uses = [
        {"type": "tool_use", "id": f"toolu_{n}", "name": "run_python", "input": {"code": code}}
        for n, code in enumerate(["6 * 7", "y"])
    ]
    [reply] = tool.answer_anthropic(session, {"role": "assistant", "content": [text, *uses]})
    good, bad = reply["content"]
    assert reply["role"] == "user"
    assert good == {
        "type": "tool_result",
        "tool_use_id": "toolu_0",
        "content": [{"type": "text", "text": "42"}],
        "is_error": False,
    }
    assert bad["is_error"]
    assert bad["content"][0]["text"].count("NameError") == 1
    assert tool.answer_anthropic(session, {"role": "assistant", "content": [text]}) == []

    figure = tool.tool_result("id", tool.Answer("", False, [emberd.Image("png", b"\x89PNG")]))
    source = {"type": "base64", "media_type": "image/png", "data": "iVBORw=="}
    assert figure["content"][1] == {"type": "image", "source": source}


def test_the_grader_gives_each_verdict(tmp_path):
    cases = {"a.in": b"1\n", "a.out": b"2\n", "b.in": b"\xef\xbb\xbf4\r\n", "b.out": b"8 \r\n\r\n"}
    for name, content in cases.items():
        (tmp_path / name).write_bytes(content)
    expected = {
        b"\xef\xbb\xbfprint(2 * int(input()))\r\n": "2/2 accepted",
        b"print(2)": "1/2 wrong answer on b",
        b"print(2); exit(1)": "0/2 runtime error on a",
        b"n = input()\nwhile n == '4': pass\nprint(2)": "1/2 time limit exceeded on b",
        b"# \xe9": "is not UTF-8",
    }
    paths = [tmp_path / f"{n}.py" for n in range(len(expected))]
    for path, code in zip(paths, expected):
        path.write_bytes(code)
    grade = [sys.executable, EXAMPLES / "grade.py", "--seconds", "0.5", tmp_path]
    graded = run(*grade, *paths)
    assert (graded.returncode, len(graded.stdout.splitlines())) == (1, len(expected)), graded.stderr
    for line, verdict in zip(graded.stdout.splitlines(), expected.values()):
        assert verdict in line

    assert run(*grade, paths[0]).returncode == 0
    (tmp_path / "b.in").unlink()
    broken = run(*grade, paths[0])
    assert (broken.returncode, "b.in" in broken.stderr) == (2, True)


def test_the_editors_tasks_run_the_open_file(tmp_path):
    file = tmp_path / "my $script.py"
    file.write_text("print('ran'); open('made.txt', 'w').write('hi')")
    for task in json.loads((EXAMPLES / "editors/tasks.json").read_text())["tasks"]:
        assert (task["type"], task["command"]) == ("process", "emberd")
        args = [Template(arg).substitute(file=file, fileDirname=tmp_path) for arg in task["args"]]
        ran = run(os.environ["TEST_BINARY"], *args)
        assert (ran.returncode, ran.stdout) == (0, "ran\n"), ran.stderr
    assert (tmp_path / "out/made.txt").read_text() == "hi"
