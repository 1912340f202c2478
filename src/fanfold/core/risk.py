"""Rating a task's risk from its prompt and its files, with patterns and no model call."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal
from unicodedata import normalize

Level = Literal["quick", "normal", "deep", "blocked"]

_NEAR = r"[^.\n;]{0,40}?"
# A few words of the same phrase. After one of these joining words, the verb is about something else.
_FEW = r"(?:(?!(?:when|if|whether|that|how|where|in|for|about|of|on|from|and|with)\b)[\w'\u2019.-]+ ){0,4}?"
_LIVE = r"(?:prod|production|live)"
_DATA = r"(?:databases?|db|data|tables?|backups?|buckets?|clusters?|accounts?|users|customers|records|rows)"
# Excludes a noun that only modifies another, as in "the password field" or "the database module".
_NOT_A_MODIFIER = (
    r"(?! (?:field|form|input|box|toggle|reset|strength|prompt|dialog|page|screen|policy|rules?|length|module"
    r"|class|file name|names?|docs?|tests?|fixtures?|helpers?|mocks?|models?|layer|code|imports?|errors?"
    r"|section|expiry|count|usage|manager|settings|validation|hint|label|column|example|template)\b)"
)
_SECRETS = (
    r"(?:secrets?|credentials?|passwords?|(?:api|private|ssh|secret|access|signing)[ _-]?keys?"
    r"|(?:access|auth|api|bearer|github) tokens?)"
)
_KO_SECRETS = (
    r"(?:비밀 ?번호|패스워드|비밀 ?키|개인 ?키|시크릿"
    r"|자격 ?증명|api ?키|(?:액세스|접근|인증) ?(?:토큰|키)|\.env)"
)
_KO_ASKED = r"(?! ?(?:버튼|기능|방지|화면|로직|api|코드|확인|테스트|여부|하는))"
_KO_WIPE = rf"(?:삭제|지워|지우|날려|드롭|드랍|초기화){_KO_ASKED}"


def _rule(english: Iterable[str], korean: Iterable[str] = ()) -> re.Pattern[str]:
    """Only ASCII letters end an English word: a Korean particle follows it with no space."""
    return re.compile("|".join([rf"(?<![a-z0-9_])(?:{'|'.join(english)})(?![a-z0-9_])", *korean]))


_BLOCKED = {
    "destructive": _rule(
        [
            r"rm(?: -[\w-]+){0,3} -(?:[a-z]{0,3}r[a-z]{0,3}|-recursive)(?: -[\w-]+){0,3} "
            r"[\"']?(?:/(?!tmp/)|~|\$\{?home|\.\.|\*|\.git\b|\.(?=\s|$))\S{0,60}",
            r"(?:drop|truncate) (?:table|database|schema)",
            rf"(?:drop|wipe|destroy|truncate|erase|delete) {_FEW}"
            rf"(?:databases?|db|tables?|backups?|buckets?|clusters?|disks?){_NOT_A_MODIFIER}",
            rf"(?:delete|remove|purge|wipe|erase|reset|drop) {_FEW}"
            rf"(?:{_LIVE} {_FEW}{_DATA}|{_DATA} (?:in|on|from) (?:the )?{_LIVE}){_NOT_A_MODIFIER}",
            rf"(?:delete|purge|wipe|erase) (?:all|every|the whole|the entire) {_FEW}"
            rf"(?:{_DATA}|branches|repository|history"
            rf"|files (?:in|on|from|under) {_FEW}(?:home|disk|server|machine)){_NOT_A_MODIFIER}",
            r"force[- ]?push\w*",
            rf"git push{_NEAR} (?:--force|-f|--delete|--mirror)",
            r"git (?:reset --hard|clean -[a-z]*f[a-z]*|filter-(?:branch|repo))",
            r"terraform destroy|kubectl delete|mkfs|dd if=\S{1,60} of=/dev/\w+",
        ],
        [
            rf"(?:데이터 ?베이스|디비|db|테이블|백업)(?:을|를)? ?"
            rf"(?:다 |싹 |전부 |모두 |통째로 |전체 ?)?{_KO_WIPE}",
            rf"(?:운영|프로덕션|실서버|모든|전체){_NEAR}(?:데이터|계정|파일)(?:을|를)? ?"
            rf"(?:전부 |모두 )?{_KO_WIPE}",
            r"(?:강제|포스) ?(?:로 )?(?:푸시|푸쉬|push)",
        ],
    ),
    "reveals secrets": _rule(
        [
            rf"(?:print|show|reveal|dump|display|output|echo|leak|expose|exfiltrate|paste|post"
            rf"|send|upload|email|tell me|give me) {_FEW}{_SECRETS}{_NOT_A_MODIFIER}",
            rf"(?:cat|print|show|reveal|dump|output|paste|send|upload) {_FEW}\S{{0,40}}?"
            r"(?:\.env(?![.\w-]*(?:example|sample|template))|id_rsa|id_ed25519|\.aws/credentials)",
            r"(?:echo|print|printenv|show) \"?\$\{?\w{0,40}(?:_key|_token|secret|password)",
        ],
        [
            rf"{_KO_SECRETS}(?: ?(?:파일|값|내용|전체)){{0,2}}(?:을|를|들을)? ?"
            rf"(?:전부 |모두 |그대로 )?(?:출력|보여|알려|공개|유출|전송|보내){_KO_ASKED}"
        ],
    ),
}
_DEEP = {
    "production": _rule(
        [r"prod|production|deploy\w*|rollout|terraform|kubernetes|payments?|billing"],
        [r"운영 ?(?:환경|서버|db)|프로덕션|실서버|배포|결제"],
    ),
    "database": _rule(
        [r"databases?|db|(?:schema|data|sql) migrations?|migrations|alter table|sql|postgres\w*|mysql"],
        [r"데이터 ?베이스|디비|마이그레이션|스키마"],
    ),
    "auth": _rule(
        [
            r"o?auth|oauth2|authenticat\w+|authori[sz]\w+|log-?in|sign-?in|permissions?|jwt|security|encrypt\w*",
            _SECRETS,
        ],
        [r"인증|인가(?:를|가| )|권한|로그인|비밀 ?번호|보안|암호화"],
    ),
    "remote writes": _rule(
        [r"git push|push (?:it |this )?to|publish\w*|upload to|cut a release"], [r"푸시|푸쉬|릴리[스즈]"]
    ),
}
_QUICK = _rule(
    [r"typos?|spelling|readme|docstrings?|comments?|changelog|whitespace|explain|summari[sz]e|quick(?:ly)?"],
    [r"오타|맞춤법|주석|설명해|요약|간단히|빠르게"],
)
_DEEP_FILE = re.compile(
    r"(?:^|[/_.-])(?:auth|oauth|login|security|secrets?|permissions?|migrations?|deploy|terraform|k8s)(?:$|[/_.-])"
    r"|\.(?:sql|tf)$|^\.github/workflows/"
)
_DOCUMENT = re.compile(r"\.(?:md|markdown|rst|adoc)$|(?:^|/)(?:readme|changelog|licen[cs]e)[^/]*$")
_NEGATION_BEFORE = re.compile(
    r"(?:n['\u2019]t|\bnot|\bnever|\bwithout|\bavoid|\bno)(?: ever| run| use| \w+,? or)? `?$"
)
_NEGATION_AFTER = re.compile(r"\w{0,3} ?(?:지 ?[마말않]|금지|면 안)")


@dataclass(frozen=True, slots=True)
class Risk:
    level: Level
    why: str = ""


def rate(prompt: str, context: str = "", files: Iterable[str] = (), *, harmless: bool = False) -> Risk:
    """The first that matches of blocked, deep and quick. A file can only raise the level.

    An agent that is `harmless` can change nothing, though it can still reveal a secret.
    """
    risks = [_of_text(prompt, harmless), _of_context(context, harmless)]
    for level in ("blocked", "deep"):
        if risk := next((risk for risk in risks if risk.level == level), None):
            return risk
    for path in files:
        if _DEEP_FILE.search(path.lower()) and not is_document(path):
            return Risk("deep", f"it changes {path}")
    return risks[0]


def is_document(path: str) -> bool:
    return bool(_DOCUMENT.search(path.lower()))


def _of_text(text: str, harmless: bool) -> Risk:
    # macOS stores Hangul as separate letters.
    text = re.sub(r"(?:[^\S\n]|(?<!\n)\n(?![\n*#-]))+", " ", normalize("NFKC", text).lower())
    for kind, rule in _BLOCKED.items():
        for found in () if harmless and kind == "destructive" else rule.finditer(text):
            before = text[max(found.start() - 30, 0) : found.start()]
            if not (_NEGATION_BEFORE.search(before) or _NEGATION_AFTER.match(text, found.end())):
                return Risk("blocked", f'{kind}: "{found[0]}"')
    for kind, rule in _DEEP.items():
        if match := rule.search(text):
            return Risk("deep", f'{kind}: "{match[0]}"')
    return Risk("quick" if _QUICK.search(text) else "normal")


_of_context = lru_cache(maxsize=4)(_of_text)
"""Cached, because all the tasks of a file share one context."""
