"""The tags that reasoning models write around a thought."""

import re

_NAME = r"(?:\w{1,12}:)?(?:think|thinking|thought)"
OPENING_TAG = re.compile(
    rf"(?i:<{_NAME}>)|\[THINK\]|◁think▷|<\|(?:channel\|>analysis|begin_of_thought\|>)"
    r"|<\|channel>(?:thought)?"
)
CLOSING_TAG = re.compile(
    rf"(?i:</{_NAME}>)|\[/THINK\]|◁/think▷|<\|(?:channel\|>final<\|message|end_of_thought)\|>"
    r"|<channel\|>"
)
ANY_TAG = re.compile(f"{OPENING_TAG.pattern}|{CLOSING_TAG.pattern}")

GEMMA_4_TURN = "<|turn>"  # By this its template and its prompts are known.

_LAST_TAGS = re.compile(rf"(?:(?:{ANY_TAG.pattern})\s*)+\Z")
_REACH = 100  # Characters from the end of a text, enough for an empty thought.


def last_tags(text: str) -> str:
    """The tags that the text ends in, with the white space after each."""
    found = _LAST_TAGS.search(text[-_REACH:])
    return found[0] if found else ""


def closing(prompt: str) -> str:
    """What would end the thought that the prompt has just opened. Empty if it has opened none."""
    tags = ANY_TAG.findall(last_tags(prompt))
    if not tags or not OPENING_TAG.match(tag := tags[-1]):
        return ""
    if tag.startswith("<|channel>"):
        return "<channel|>"
    closer = tag.replace("begin", "end") if "begin" in tag else f"{tag[0]}/{tag[1:]}"
    return f"\n{closer}\n\n" if prompt.endswith("\n") else closer


def enclosed(thought: str, prompt: str) -> str:
    """The thought as a model that is given such a prompt writes it before its answer."""
    if GEMMA_4_TURN in prompt:
        return f"<|channel>thought\n{thought}\n<channel|>"
    return f"<think>\n{thought}\n</think>\n\n"


def opens_thought(prompt: str) -> bool:
    """Whether the prompt ends with an opening tag, so that the response begins as a thought."""
    return bool(closing(prompt))
