"""The requests that Dify makes of its sandbox."""

import httpx
import pytest


@pytest.fixture
def run(url, key):
    def post(code, language="python3", key=key):
        body = {"language": language, "code": code, "preload": "", "enable_network": True}
        headers = {"X-Api-Key": key}
        return httpx.post(f"{url}/v1/sandbox/run", json=body, headers=headers, timeout=300)

    return post


def test_a_warning_does_not_fail_a_node_and_an_exception_does(run):
    answer = run("import warnings; warnings.warn('old'); print('<<RESULT>>{}<<RESULT>>')").json()
    assert answer["code"] == 0
    assert answer["data"] == {"stdout": "<<RESULT>>{}<<RESULT>>\n", "error": ""}
    assert "ZeroDivisionError" in run("1 / 0").json()["data"]["error"]
    assert "exit code 3" in run("raise SystemExit(3)").json()["data"]["error"]


def test_a_template_has_jinja(run):
    code = "if True:\n    import jinja2\nprint(jinja2.Template('{{ a }}!').render(a=1))"
    assert run(code).json()["data"] == {"stdout": "1!\n", "error": ""}


def test_javascript_and_a_wrong_key_are_refused(run):
    refusal = run("console.log(1)", language="nodejs").json()
    assert (refusal["code"], "only Python" in refusal["message"]) == (-400, True)
    assert run("", key="wrong").status_code == 401
