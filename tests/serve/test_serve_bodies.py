"""The model that a body names, and what its engine is sent."""

import json

import pytest

FORM = {"Content-Type": 'multipart/form-data; boundary="b"'}


def form(*parts):
    return (
        "".join(f"--b\r\nContent-Disposition: form-data; {name}\r\n\r\n{text}\r\n" for name, text in parts)
        + "--b--\r\n"
    )


def sent(manager, body, headers=None):
    """The body as the engine gets it."""
    reply = manager.request("POST", "/v1/completions?raw", body.encode(), headers)
    assert reply.status == 200, reply.text
    return reply.json["raw"]


@pytest.mark.parametrize("padding", [0, 2 << 20])
def test_an_alias_becomes_the_models_name_and_nothing_else_changes(manager, padding):
    manager.serve({'org/"é"': {"aliases": ["default"]}, "other": {}})
    rest = f', "seed": 1e400, "n": {{"model": "default"}}, "prompt": "{"x" * padding}\\ud83d" }} '
    assert sent(manager, '\ufeff{ "mod\\u0065l" : "d\\u0065fault"' + rest) == '{ "mod\\u0065l" : "org/\\"é\\""' + rest

    decoy = ('name="file"; filename="; name=model"', f'; name="model"\r\n\r\nother\r\n--bb{"x" * padding}')
    assert sent(manager, form(decoy, ("name=model", "default")), FORM) == form(decoy, ("name=model", 'org/"é"'))
    heard = manager.client().audio.transcriptions.with_raw_response.create(
        model="default", file=b"sound", extra_query={"raw": 1}
    )
    assert 'name="model"\r\n\r\norg/"é"\r\n' in json.loads(heard.text)["raw"]
    assert [(model.id, model.parent) for model in manager.client().models.list()][1] == ("default", 'org/"é"')


def test_an_adapter_keeps_its_name_and_its_field_is_the_managers(manager):
    manager.serve({"a": {"adapters": {"sql": manager.write_gguf(manager.folder / "sql.gguf")}}})
    on, off = '[{"id":0,"scale":1.0}]', '[{"id":0,"scale":0.0}]'
    assert sent(manager, '{"model": "sql", "z": {} }\n') == f'{{"model": "sql", "z": {{}} ,"lora":{on}}}\n'
    assert sent(manager, f'{{"lora": {on}, "model": "a"}}') == f'{{"lora": {off}, "model": "a"}}'
    assert sent(manager, "{ }") == f'{{ "lora":{off}}}'
    manager.request("POST", "/v1/completions", f'{{"lora": [], "lora": {on}}}').error(400, "invalid_argument", "`lora`")


def test_a_body_in_which_an_engine_could_find_another_model_is_refused(manager):
    manager.serve({"a": {}, "b": {}})
    for body in ('{"model": "a", "model": "b"}', '{"model": null, "\\u006dodel": "b"}'):
        manager.request("POST", "/v1/completions", body).error(400, "invalid_argument", "`model` 2 times")
    for body in (
        b'{"model": "a"} {"model": "b"}',
        b'{"model": "a", "x": "\xff"}',
        b'{"model": "a", "x": ' + b"[" * 10**6,
    ):
        manager.request("POST", "/v1/completions", body).error(400, "invalid_argument", "JSON object")
    first = ('name="model"', "a")
    for body, problem in {
        form(first, ("NAME=model", "b")): "more than once",
        form(first, ('name="x"; name="model"', "b")): "one name",
        form(first, ("name=x; name*=utf-8''model", "b")): "one name",
        form(first, ("name=x\r\nContent-Disposition: form-data; name=model", "b")): "one name",
        form(first)[:-8]: "cut short",
        '{"model": "a"}': "its boundary",
    }.items():
        manager.request("POST", "/v1/audio/transcriptions", body, FORM).error(400, "invalid_argument", problem)
    assert manager.events("start") == []
