"""What looks like a secret, by its name or by its value."""

import ipaddress
import re
from collections.abc import Iterator
from urllib.parse import unquote

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
# These make a name secret wherever they stand in it, also at the end of a longer word, as in PGPASSWORD.
_STRONG = re.compile(
    r"(PASSWORDS?|PASSWD|PASSPHRASE|SECRETS?|TOKEN|CREDENTIALS?|CREDS|AUTHORIZATION"
    r"|(API|ACCESS|ACCOUNT|AUTH|ENCRYPTION|LICENSE|MASTER|PRIVATE|SECRET|SIGNING) ?KEYS?"
    r"|(DB|KEY|SMTP|SSH|STORE)PASS|(DB|MYSQL|ROOT|SMTP|ADMIN) (PASS|PWD)|AUTH (CONFIG|IDENT)"
    r"|^(OTEL|ANTHROPIC|OPENAI) .*HEADERS|^(BW|OP) SESSION)\b"
)
# These are ordinary words too, so they count only at the end.
_WEAK = re.compile(r"(\b(KEYS?|PASS|PAT|AUTH|COOKIE|SALT|TOKENS|WEBHOOK|WEBHOOK URL)| PWD?)$")
# A setting about a secret, or another kind of key.
_HARMLESS = re.compile(
    r"\b(FILE|PATH|DIR|HOME|NAME|USER|USERNAME|TYPE|LENGTH|SIZE|LIMIT|COUNT|TIMEOUT|TTL|EXPIRY|EXPIRATION"
    r"|LIFETIME|MINUTES|SECONDS|MS|HELPER|PROVIDERS?|BACKEND|STORE|COMMAND|CMD|MODE|ALGORITHM|PREFIX|REGION"
    r"|HOST|PORT|ENDPOINT|(?<!WEBHOOK )URL|URI|ARN|DIRECTORY|(MAX|THINKING|OUTPUT|INPUT) TOKENS"
    r"|(PUBLIC|PUBLISHABLE|CACHE|SORT|PARTITION|FOREIGN|INTEGRITY|PROJECT|CONFIG) KEYS?)$"
)
_TEMPLATE = re.compile(r"example|sample|template|\.dist$")
_SWITCH = re.compile(r"|\d{1,3}|true|false|yes|no|on|off|none|null|auto", re.IGNORECASE)
_TOKEN = re.compile(
    r"(?<![\w-])(?:gh[pousr]_[A-Za-z0-9]{30,}|github_pat_\w{30,}|gl(?:pat|rt|dt|ptt)-[\w.-]{20,}"
    r"|sk-(?:ant|proj|or|svcacct|admin)-[\w-]{16,}|sk-[A-Za-z0-9]{32,}|[sr]k_(?:live|test)_[A-Za-z0-9]{16,}"
    r"|whsec_\w{24,}|xox[abeprs]-[\w-]{16,}|xapp-\d-[\w-]{16,}|(?:AKIA|ASIA)[A-Z0-9]{16}\b|AIza[\w-]{35}"
    r"|ya29\.[\w.-]{30,}|(?:npm|hf|gsk)_[A-Za-z0-9]{30,}|pypi-Ag[\w-]{30,}|do[opr]_v1_[a-f0-9]{40,}"
    r"|dckr_pat_[\w-]{20,}|hv[sb]\.[\w-]{24,}|shp(?:at|ss)_[a-f0-9]{32}|lin_api_\w{30,}"
    r"|SG\.[\w-]{20,}\.[\w-]{20,}|AGE-SECRET-KEY-1[A-Z0-9]{50,}|eyJ[\w-]{8,}\.eyJ[\w-]{8,}\.[\w-]*)"
    r"|(?<=hooks\.slack\.com/services/)[\w/]{20,}|(?<=discord\.com/api/webhooks/)[\w/-]{20,}"
    r"|(?:(?<=Bearer )|(?<=bearer )|(?<=: [Bb]asic ))[\w.~+/=-]{16,}",
    re.ASCII,
)
_PRIVATE_KEY = re.compile(r"-----BEGIN [A-Z ]*PRIVATE KEY(?: BLOCK)?-----(.*?)(?:-----END|\Z)", re.DOTALL)
USERINFO = re.compile(r"""(?<=://)(?P<userinfo>[^\s/"<>]+)@(?=(?P<host>\[[^\]\s]*\]|[\w.%-]*))""")
# In a URL's query, a connection string or a command's options.
PARAMETER = re.compile(
    r"(?:(?<=password=)|(?<=passwd=)|(?<=[; ]pwd=)|(?<=token=)|(?<=secret=)|(?<=api_key=)|(?<=apikey=)"
    r"""|(?<=accountkey=)|(?<=accesskey=)|(?<=[?&]key=)|(?<=[?&]sig=))["']?(?P<value>[^\s;&"'<]+)""",
    re.IGNORECASE,
)
# The form of Go's MySQL driver, and a password with a slash that should have been escaped.
_LOOSE_LOGIN = re.compile(
    r"^\w+:(?P<go>\S+)@tcp\((?P<at>[^:)]*)|://[\w.-]*:(?!\d+/)(?P<raw>[^\s@/]*/[^\s@]*)@(?P<host>[\w.-]+)"
)
_HOST = re.compile(r"(?:://(?:[^\s/@]*@)?|\b(?:host|server|data source)=)(\[[^\]\s]*\]|[\w.-]+)", re.I)
_TOKEN_AS_USER = re.compile(r"(?=.*\d)[\w-]{20,}")


def is_secret_name(name: str) -> bool:
    """For a variable or a setting, in any case and with any separators."""
    words = " ".join(_WORD.findall(name)).upper()
    return bool(_STRONG.search(words) or _WEAK.search(words)) and not _HARMLESS.search(words)


def is_named_secret(name: str, value: str) -> bool:
    """Whether `name` says that the whole of `value` is a secret. A switch such as USE_TOKEN=1 is none."""
    if name.startswith("BUNDLE_") and "__" in name and re.fullmatch(r"[^\s:/]+:[^\s/]\S*", value):
        return True  # Bundler names a login after its host.
    return is_secret_name(name) and not _SWITCH.fullmatch(value)


def secrets_in(text: str, *, loopback: bool = True) -> Iterator[str]:
    """The tokens, private keys and passwords in `text`. `loopback` includes those of local servers."""
    yield from _TOKEN.findall(text)
    yield from (key.strip() for key in _PRIVATE_KEY.findall(text))
    for url in USERINFO.finditer(text):
        user, _, password = url["userinfo"].partition(":")
        if loopback or not _is_loopback(url["host"]):
            if _TOKEN_AS_USER.fullmatch(user):
                yield user
            if password:
                yield from dict.fromkeys((password, unquote(password)))
    for login in _LOOSE_LOGIN.finditer(text):
        if loopback or not _is_loopback(login["at"] or login["host"] or ""):
            yield login["go"] or login["raw"]
    hosts = _HOST.findall(text)
    if loopback or not hosts or not all(map(_is_loopback, hosts)):
        yield from (value for value in PARAMETER.findall(text) if not _SWITCH.fullmatch(value))


def holds_secret(text: str) -> bool:
    return any(secrets_in(text, loopback=False))


def is_git_credential(key: str) -> bool:
    """For a key of git's config, such as `http.https://example.com/.extraheader`."""
    section, last = key.lower().partition(".")[0], key.rpartition(".")[2]
    if section == "credential" or last.lower() == "extraheader":
        return True
    return section != "alias" and key.lower() != "user.signingkey" and is_secret_name(last)


def _is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host.strip("[]"))
    except ValueError:
        return host.lower().rpartition(".")[2] == "localhost"
    return address.is_loopback or address.is_unspecified


def is_env_file(path: str) -> bool:
    """Whether it is a `.env` file with a person's own values, and no template for one."""
    name = path.rpartition("/")[2]
    return (name.startswith(".env") or name.endswith(".env")) and not _TEMPLATE.search(name)
