import json

import pytest

from fanfold.core.secrets import Redactor


@pytest.mark.parametrize("secret", ["plain-0123456789", 'a"b\\c-0123456789', "é\n-0123456789"])
def test_a_secret_is_taken_out_of_json_and_of_json_within_it_and_comes_back(secret, monkeypatch):
    monkeypatch.setenv("SOME_PASSWORD", secret)
    record = {"text": secret, "arguments": json.dumps({"command": secret})}
    stored = Redactor().exactly(json.dumps(record))
    assert "0123456789" not in stored + Redactor()(json.dumps(secret, ensure_ascii=False))
    assert json.loads(Redactor().restore(stored)) == record
