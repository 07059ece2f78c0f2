"""Tells what an error's message is about by its key words and numbers, in English and Chinese.

Every server words the same few failures in its own way, so no rule here is one vendor's sentence. A failure is known by
a subject, such as "context length", near a fault, such as "exceeds".
"""

import re

from rawproxy.llm.errors.failure import Code

MAX_SEARCHED = 800  # Only this many characters of a message are searched, since the search blocks the event loop.


def _any(*patterns: str) -> str:
    return "|".join(patterns)


def _near(subject: str, fault: str, gap: int) -> str:
    """Returns a pattern for `subject` and `fault` in either order, with at most `gap` characters between them."""
    return rf"(?:{subject}).{{0,{gap}}}(?:{fault})|(?:{fault}).{{0,{gap}}}(?:{subject})"


_PROMPT = r"prompt|input|messages?|conversation|history"
_WINDOW = _any(
    r"context[ _-]?(?:length|window|size|limit)|\bn_ctx",
    r"max\w*[ _](?:seq\w*|model|prompt|input)[ _](?:len|tokens)",
)
_PROMPT_SIZE = _any(
    _WINDOW,
    rf"(?:{_PROMPT}|total|request(?:ed)?)s?(?:'s)?[ _`]{{1,2}}(?:token|length|characters)",
    rf"(?:length|tokens) (?:of|in) (?:the |your |all )?(?:{_PROMPT}|request)|input content length",
    r"token (?:limit|count)|number of tokens|\d tokens",
)
_EXCESS = _any(
    r"exceed|overflow|beyond|over the|too (?:long|large|big|many)|(?:longer|greater|larger|bigger|more) than",
    r"less than|(?:must|should) (?:be|have) (?:<|at most)|out of range|range of|\d > ?\d",
    r"reduce|shorten|not enough",
)
_TOO_LONG = _any(
    _near(_PROMPT_SIZE, _EXCESS, 80),
    rf"(?:{_PROMPT}|context)(?: \([^)]{{0,30}}\))?(?: is| are| was)? (?:too (?:long|large|big)|overflow)",
    r"context_overflow|(?:prompt|conversation) exceeds|too many (?:\w+ ){0,2}tokens|maximum (?:context|prompt) length",
    r"(?:输入|提示词|对话|内容).{0,10}超[过出].{0,10}(?:长度|token)",
    _near("上下文|输入|提示词|对话|消息|文本|prompt|tokens?", "超长|过长|太长", 8),
    _near("上下文|(?:输入|提示词|对话|消息|文本|内容|prompt).{0,6}(?:长度|token)|tokens? ?[数总长]", "超[过出限]", 30),
)
_SHORTAGE = _any(
    r"insufficient|too low|exhausted|depleted|out of|used (?:up|all)",
    r"(?:not|n't) (?:\w+ )?(?:enough|sufficient|any)",
)
_NO_MONEY = _any(
    _near(r"\bbalance|\bcredits?\b|\bfunds\b", _SHORTAGE, 30),
    r"\bno (?:\w+ )?(?:credits|balance)|in arrears|overdue|recharge|account is in good standing",
    r"(?:billing|spend(?:ing)?) (?:hard )?(?:limit|cap)",
    r"(?:余额|额度|积分|点数|资源包).{0,8}(?:不足|用[尽完]|耗尽)|欠费|请.{0,4}充值|预扣费.{0,4}失败",
)
# Matches words for a spent quota. It is not used for a 429, where vendors use the same words for a limit that passes in
# a minute.
_NO_QUOTA = _near(r"\bquota|(?:usage|key) limit|(?<!thinking )\bbudget\b", _any("exceeded|reached", _SHORTAGE), 30)
# Matches a limit of a subscription, or one that lasts for hours or more. Such a limit counts as a spent quota, since it
# will not reset while a client retries.
_LONG_QUOTA = _any(
    r"(?:subscription|plan|hour(?:ly)?|daily|weekly|monthly|session) (?:\w+ )?(?:quota|usage limit)",
    r"(?:小时|每日|今日|每周|本周|每月|本月|套餐).{0,8}(?:限额|额度|使用上限)",
)
_RATE_LIMITED = _any(
    r"rate.?limit|too many requests|per min|\b[rt]pm\b|concurrency limit|throttl",
    r"限流|请求频率|频繁|并发.{0,6}[限过超]",
)
_FILTERED = _any(
    _near(r"content (?:\w+ )?(?:filter|policy|moderation)|usage polic", "block|violat|trigger|reject", 60),
    r"content exists risk|considered high risk",
    r"flagged as|(?:inappropriate|sensitive|unsafe) content",
    r"敏感(?:内容|词|信息)|内容.{0,6}(?:违规|不合规|审核)",
)
_BAD_KEY = _any(
    r"(?:incorrect|invalid) api.?key|api.?key (?:is )?(?:not valid|invalid|expired)",
    r"无效的?(?:令牌|密钥)|令牌.{0,3}(?:无效|过期)",
)
_NO_MODEL = _any(
    r"\b(?:invalid|not a valid) model\b(?! (?:output|response|input))|model identifier is invalid",
    r"^(?:the )?(?:requested )?model(?: \S+)? is not (?:supported|available)\W*$",
    r"not supported model |'' model is not (?:supported|available)|unknown model\b|no such model",
    r"model(?: `[^`]*`| \S*)? (?:is |was |does )?not (?:found|exist)",
    r"model.*(?:has been (?:decommissioned|deprecated|retired)|is no longer available|reached the end of its life)",
    r"模型.{0,40}(?:不存在|已下线)",
)
_OVERLOADED = r"overloaded|(?:server|service|system) is (?:too )?busy|at capacity|繁忙|负载.{0,4}(?:饱和|过高)"
_PASSING = r"(?:try again|retry) later|temporarily unavailable|\bdegraded\b|稍后[再重]试|网络错误|暂时不可用"
_INVALID = _any(
    r"input validation|validation error|bad request",
    r"(?:invalid|unsupported|unknown) (?:request|param|argument|value|schema)",
    r"参数.{0,4}(?:错误|非法|有误|无效)|(?:无效|非法)的?(?:请求|参数)",
)

# In each list the first pattern that matches wins. Rate limits come before `_TOO_LONG`, since a limit on tokens a
# minute is often worded like one on the prompt's length.
_IN_A_REFUSAL = (
    (_NO_MONEY, Code.QUOTA_EXCEEDED),
    (_RATE_LIMITED, Code.RATE_LIMIT),
    (_NO_QUOTA, Code.QUOTA_EXCEEDED),
    (_TOO_LONG, Code.CONTEXT_TOO_LONG),
    (_FILTERED, Code.CONTENT_BLOCKED),
    (_BAD_KEY, Code.AUTH_FAILED),
    (_NO_MODEL, Code.MODEL_NOT_FOUND),
)
_WITH_NO_STATUS = ((_OVERLOADED, Code.OVERLOADED), (_INVALID, Code.BAD_REQUEST))

_QUOTATION = r"""(?<![a-z0-9])(?:'[^']*'|"[^"]*")(?![a-z0-9])"""
_OUTPUT = r"max\w*[ _](?:new_|output_|completion_)?tokens|(?:output|completion|budget)[ _]tokens?"
_NUMBER = r"(?<![\w.-])(\d{1,9})"
# These patterns find the context's size and the input's size in a message that states both.
_CONTEXT_NUMBER = rf"context limit: \d+ \+ \d+ > (\d+)|(?:{_WINDOW}|must be <=|上下文)\D{{0,40}}{_NUMBER}"
_INPUT_NUMBER = _any(
    rf"{_NUMBER} (?:tokens |in |from |of |for |the |your |text |tool |image )*`?(?:input|prompt|messages|functions)",
    rf"(?:input|prompt|输入)[ _]?(?:tokens?|length|长度)?(?: count)?(?: is| has| of)?[ :=(为]{{1,3}}{_NUMBER}",
    r"(\d+) \+ \d+ >",
)


def meaning_of(message: str, status: int) -> Code | None:
    """Returns the code that a message's words point to, if any. `status` is 200 for an error that named none."""
    # Quoted text is removed, since it is a name or an echo of the request, and not the vendor's own judgement.
    text = re.sub(_QUOTATION, "''", message[:MAX_SEARCHED].lower())
    if status == 429:
        return Code.QUOTA_EXCEEDED if re.search(_any(_NO_MONEY, _LONG_QUOTA), text) else None
    for pattern, code in _IN_A_REFUSAL + (_WITH_NO_STATUS if status == 200 else ()):
        if re.search(pattern, text, re.DOTALL) and not (code is Code.CONTEXT_TOO_LONG and _is_about_output(text)):
            return code
    return None


def is_passing(message: str) -> bool:
    """Whether a refusal's words blame the server and not the request, so that another target may well take it."""
    text = re.sub(_QUOTATION, "''", message[:MAX_SEARCHED].lower())
    return bool(re.search(_any(_OVERLOADED, _PASSING), text)) and not re.search(_INVALID, text)


def _is_about_output(text: str) -> bool:
    """Whether a message about too many tokens speaks of the output limit alone."""
    return bool(re.search(_OUTPUT, text)) and not re.search(rf"{_WINDOW}|{_PROMPT}|total|in request|上下文|输入", text)


def room_for_output(message: str) -> int | None:
    """Returns the tokens that the prompt leaves free in the context, if the message counts both."""
    text = re.sub(r"(?<=\d),(?=\d{3})", "", message[:MAX_SEARCHED].lower())
    context = re.search(_CONTEXT_NUMBER, text)
    # The counts form a set, since a message may state the same one twice. A count of "at least" so many is of no use:
    # it is only where the server stopped counting.
    inputs = {int("".join(groups)) for groups in re.findall(_INPUT_NUMBER, text)}
    if context is None or not inputs or "at least" in text:
        return None
    return int(context[1] or context[2]) - sum(inputs)
