"""The tasks that have a name, and a user's own."""

from catto_jax.runtime import files
from catto_jax.runtime.errors import BadKeyword, UserError
from catto_jax.tasks.kinds import AnswerOrAbstain, Classification, Sets, Task
from catto_jax.tasks.maps import letter_of, number_between, one_of

_ACTIONS = ("direct", "tool_call", "request_for_info", "cannot_answer")
_SHORT_ANSWER = AnswerOrAbstain(
    prompt='Question: {question}\nReply with a few words only, or with "I don\'t know".'
)

TASKS: dict[str, Task] = {
    "stsb": Classification(
        prompt="First sentence: {sentence1}\nSecond sentence: {sentence2}\nHow alike are they in "
        "meaning, from 0 (unrelated) to 5 (the same)? Reply with one digit.",
        classes=list("012345"),
        loss="l1",
        read=number_between(0, 5),
        columns="sentence1=1,sentence2=2,answer=3",
    ),
    "sst5": Classification(
        prompt="Review: {question}\nHow many stars does this review give, from 1 (very negative) "
        "to 5 (very positive)? Reply with one digit.",
        classes=list("12345"),
        loss="l1",
        read=number_between(1, 5),
        columns="answer=1,question=2",
    ),
    "mmlu": Classification(
        prompt="{question}\n{choices}\nAnswer with one letter.",
        classes=list("ABCD"),
        read=letter_of(4),
        columns="question=1,choices=2+3+4+5,answer=6",
        max_new_tokens=8,
    ),
    "when2call": Classification(
        prompt="{question}\nWhat should an assistant with those tools do with that request?\n"
        "A. Reply without a tool\nB. Call a tool\nC. Ask for a missing detail\n"
        "D. Say that it cannot help\nAnswer with one letter.",
        classes=_ACTIONS,
        read=letter_of(4),
        label=one_of(_ACTIONS),
        replies=list("ABCD"),
        max_new_tokens=8,
    ),
    "simpleqa": _SHORT_ANSWER,
    "triviaqa": _SHORT_ANSWER,
    "protoqa": Sets(
        prompt="{question}\nList a few common answers, a word or two each, with commas between."
    ),
}


def find_task(name: str | Task) -> Task:
    """A Python file is run, so name only one that you trust."""
    if isinstance(name, Task):
        return name
    if not isinstance(name, str):
        raise BadKeyword(
            f"`task={name!r:.80}`: give a name, a Python file or a task of catto.tasks."
        )
    if name.lower() in TASKS:
        return TASKS[name.lower()]
    path = files.local_path(name)
    if path.suffix.lower() != ".py" or not path.is_file():
        raise UserError(f"`task={name!r}`: name one of {', '.join(TASKS)}, or a Python file.")
    task = files.run_python(path).get("TASK")
    if not isinstance(task, Task):
        raise UserError(f"{path} must set TASK to a Classification, an AnswerOrAbstain or a Sets.")
    return task
