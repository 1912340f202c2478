import json
import subprocess
import tomllib
from xml.dom import minidom

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fanfold.core.credentials import without_credentials

S = "s3cr3tvalue"
FILES = {
    "npmrc": (
        f"registry=https://me:{S}@r.test/\n//r.test/:_authToken={S}\n_auth = {S}==\n"
        f";_password={S}\nfund=false\n",
        "registry=https://r.test/\nfund=false\n",
    ),
    "yarnrc": (f'"//r.test/:_authToken" "{S}"\nregistry "https://r.test"\n', 'registry "https://r.test"\n'),
    "yarnrc.yml": (
        f"npmScopes:\n  a:\n    npmAuthToken: >-\n      {S}\n    npmAlwaysAuth: true\nnpmAuthIdent: me:{S}\n",
        "npmScopes:\n  a:\n    npmAlwaysAuth: true\n",
    ),
    "pip.conf": (
        f"[global]\nextra-index-url =\n  https://{S}@a.test/simple\n  https://me@x.test:{S}@b.test/simple\n",
        "[global]\nextra-index-url =\n  https://a.test/simple\n  https://b.test/simple\n",
    ),
    "gradle.properties": (
        f"repoPassword={S}\\\n  {S}\nsigning.password: {S}\ngpr.key={S}\n"
        f"jvmargs=-Dhttp.proxyPassword={S} -Xmx1g\n",
        "jvmargs=-Dhttp.proxyPassword= -Xmx1g\n",
    ),
    "bundle": (
        f'---\nBUNDLE_GEMS__A__TEST: "me:{S}"\nBUNDLE_GEM__FURY__IO: "{S}"\nBUNDLE_JOBS: "4"\n',
        '---\nBUNDLE_JOBS: "4"\n',
    ),
    "condarc": (
        f"channels:\n  - https://c.test/t/{S}-{S}/main\n  - https://me:{S}@d.test\n",
        "channels:\n  - https://c.test/main\n  - https://d.test\n",
    ),
    "go env": (f"GOPROXY=https://me:{S}@p.test,direct\n", "GOPROXY=https://p.test,direct\n"),
    "two URLs": (f"P=https://a.test,https://me:{S}@b.test\n", "P=https://a.test,https://b.test\n"),
}


@pytest.mark.parametrize("kind", FILES)
def test_a_settings_file_loses_only_its_credentials(kind):
    before, after = FILES[kind]
    assert without_credentials(before) == after == without_credentials(after)


def test_git_reads_the_rest_of_its_config(tmp_path):
    file = tmp_path / "config"
    file.write_text(
        without_credentials(
            f'[user]\n\tname = Me\n\tsigningkey = ABCD\n[url "https://me:{S}@h.test/"]\n\tinsteadOf = gh:\n'
            f'[url "ssh://git@h.test/"]\n\tinsteadOf = s:\n[remote "o"]\n\turl = https://{S}@h.test/a\n'
            f'[http "https://h.test/"] extraheader = AUTHORIZATION: basic {S}\n\tsslVerify = true\n'
            f'[credential]\n\thelper = "!f() {{ echo \\\n {S}; }}; f"\n[github]\n\ttoken = {S}\n'
            f"[sendemail]\n\tsmtppass = {S}\n[alias]\n\tkey = log\n"
        )
    )
    assert subprocess.check_output(["git", "config", "-f", file, "-l"], text=True).splitlines() == [
        "user.name=Me",
        "user.signingkey=ABCD",
        "url.https://h.test/.insteadof=gh:",
        "url.ssh://git@h.test/.insteadof=s:",
        "remote.o.url=https://h.test/a",
        "http.https://h.test/.sslverify=true",
        "alias.key=log",
    ]


def test_toml_stays_valid():
    text = (
        f'[registries]\na = {{ index = "sparse+https://me:{S}@r.test/", token = "{S}" }}\n'
        f'[registry]\ntoken = """\n{S}\n"""\nglobal-credential-providers = ["cargo:token"]\n'
        f'[[index]]\nurl = "https://me:{S}@i.test"\npassword = "{S}"\n'
    )
    assert tomllib.loads(without_credentials(text)) == {
        "registries": {"a": {"index": "sparse+https://r.test/"}},
        "registry": {"global-credential-providers": ["cargo:token"]},
        "index": [{"url": "https://i.test"}],
    }


@pytest.mark.parametrize(
    "text",
    [
        f"<settings><server><id>kept</id><password><![CDATA[{S}<]]></password><passphrase>{S}</passphrase>"
        f"<httpHeaders><property><value>{S}</value></property></httpHeaders></server><!-- {S} --></settings>",
        f'<?xml version="1.0"?>\n<configuration>\n<add key="kept" value="https://me:{S}@n.test"/>\n'
        f'<add key="http_proxy.password" value="{S}" />\n<packageSourceCredentials>\n'
        f'<a><add key="ClearTextPassword" value="{S}"/></a>\n</packageSourceCredentials></configuration>',
    ],
)
def test_xml_stays_valid(text):
    cleaned = minidom.parseString(without_credentials(text)).toxml()
    assert S not in cleaned
    assert "kept" in cleaned


@given(
    st.dictionaries(
        st.sampled_from(["name", "jobs", "token", "password", "api-key"]),
        st.text("ab =#'\"\\\n[]{", min_size=1),
    )
)
def test_toml_keeps_exactly_its_other_settings(settings):
    text = "[tool]\n" + "".join(f"{key} = {json.dumps(f'x{value}x')}\n" for key, value in settings.items())
    kept = {key: f"x{value}x" for key, value in settings.items() if key in ("name", "jobs")}
    assert tomllib.loads(without_credentials(text)) == {"tool": kept}
