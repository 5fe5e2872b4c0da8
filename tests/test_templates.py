"""Every chat template in TRL's wheel, against transformers' own rendering.

A turn must train exactly what the model would have to write, after exactly the prompt that it would be given, up to a
token that stops it. A conversation may be refused only where transformers fails on it, or leaves a part of it out.
Run with `-s` for the counts.
"""

import collections
import contextlib
import itertools
import json
import re

import pytest

from jaxrlhf import InputError
from jaxrlhf.io.conversations import Conversation
from tests.chatting import assistant, call, chat_model, reader, result, system, tool, trl_templates, user

pytestmark = pytest.mark.oracle

TOOLS = [tool("PART0", "city")]
CALL = assistant("", tool_calls=[call("PART0", city="PART3")])
CASES = {
    "several turns": ([user("PART1?"), assistant("PART2."), user("PART3?"), assistant("PART4.")], None),
    "system message": (
        [system("PART1."), user("PART2?"), assistant("PART3."), user("PART4?"), assistant("PART5.")],
        None,
    ),
    "reasoning as a field": (
        [
            user("PART1?"),
            assistant("PART3.", reasoning_content="PART2"),
            user("PART4?"),
            assistant("PART6.", reasoning_content="PART5"),
        ],
        None,
    ),
    "reasoning in the content": (
        [user("PART1?"), assistant("<think>\nPART2\n</think>\n\nPART3."), user("PART4?"), assistant("PART5.")],
        None,
    ),
    "tool call": ([user("PART2?"), CALL, result("PART0", "PART4"), assistant("PART5.")], TOOLS),
    "everything": (
        [
            system("PART1."),
            user("PART2?"),
            CALL | {"reasoning_content": "PART6"},
            result("PART0", "PART4"),
            assistant("PART5.", reasoning_content="PART7"),
            user("PART8?"),
            assistant("PART9."),
        ],
        TOOLS,
    ),
}


def parts_of(value):
    return set(re.findall(r"PART\d", json.dumps(value)))


def forms_of(messages):
    """As given; and as templates need them that read only parts, only JSON text, or no empty content."""
    yield messages
    yield [message | {"content": [{"type": "text", "text": message["content"]}]} for message in messages]
    yield json.loads(json.dumps(messages).replace('{"city": "PART3"}', json.dumps('{"city": "PART3"}')))
    yield [{key: value for key, value in message.items() if value != ""} for message in messages]


def rendered(tokenizer, messages, tools, **options):
    """By transformers, in the first form that shows the user's first message. None if the template takes none."""
    question = next(message["content"] for message in messages if message["role"] == "user")
    for form in forms_of(messages):
        with contextlib.suppress(Exception):
            text = tokenizer.apply_chat_template(form, tools=tools, tokenize=False, **options)
            if question in text and "'type': 'text'" not in text:
                return text
    return None


def turns_by_transformers(tokenizer, messages, tools):
    for index, message in enumerate(messages):
        if message["role"] == "assistant":
            prompt = rendered(tokenizer, messages[:index], tools, add_generation_prompt=True)
            yield message, prompt, rendered(tokenizer, messages[: index + 1], tools)


def trained_turns(texts):
    for ids, trained in texts:
        for is_trained, group in itertools.groupby(range(len(ids)), key=trained.__getitem__):
            places = list(group)
            if is_trained:
                yield ids[: places[0]], ids[places[0] : places[-1] + 1]


def check_rule(model, messages, tools, texts):
    tokenizer, stop_ids = model.tokenizer, model.architecture.stop_ids
    expected = turns_by_transformers(tokenizer, messages, tools)
    seen = ""
    for (context, written), (message, prompt, finished) in zip(trained_turns(texts), expected, strict=True):
        assert context == tokenizer(prompt, add_special_tokens=False).input_ids
        assert [token in stop_ids for token in written] == [False] * (len(written) - 1) + [True]
        reply = tokenizer.decode(written)
        assert parts_of(reply) == parts_of(message)
        if finished.startswith(prompt) and parts_of(finished.removeprefix(prompt)) == parts_of(message):
            own = finished.removeprefix(prompt)
            if own.count("</think>") <= 1:  # Otherwise the template put tags around those of the content.
                assert own.startswith(tokenizer.decode(written[:-1]))
        answer = max(parts_of([message["content"].rpartition("</think>")[2], message.get("tool_calls")]))
        ending = tokenizer.decode(written[:-1]).rpartition(answer)[2]
        assert finished.rpartition(answer)[2].startswith(ending)
        # Reasoning that is opened, by the prompt or by the reply, is closed once, and before the answer.
        last_turn = prompt[max(map(prompt.rfind, parts_of(prompt))) :] + reply
        if "<think>" in last_turn:
            assert last_turn.count("<think>") == last_turn.count("</think>") == 1
            assert answer in last_turn.partition("</think>")[2]
        seen += prompt + reply
    assert parts_of(seen) == parts_of([messages, tools])


def check_refusal(model, messages, tools):
    turns = list(turns_by_transformers(model.tokenizer, messages, tools))
    if any(prompt is None or finished is None for _, prompt, finished in turns):
        return
    in_prompts = parts_of([prompt for _, prompt, _ in turns])
    lost = parts_of([[x for x in messages if x["role"] != "assistant"], tools]) - in_prompts
    lost |= parts_of(tools) - parts_of(turns[0][1])
    for message, prompt, finished in turns:
        lost |= parts_of(message) - parts_of(finished)
        has_reasoning = "reasoning_content" in message or "<think>" in message["content"]
        if has_reasoning and prompt.rstrip().endswith(("</think>", "<channel|>")):
            lost.add("the reasoning, which the prompt has closed")
    assert lost


@pytest.fixture(scope="module")
def models():
    return {path.stem: chat_model(path.read_text()) for path in sorted(trl_templates().glob("*.jinja"))}


@pytest.mark.parametrize("case", CASES)
def test_the_rule_holds_or_the_template_is_refused_for_a_true_reason(models, case, subtests):
    messages, tools = CASES[case]
    outcomes = collections.Counter()
    for name, model in models.items():
        with subtests.test(name):
            try:
                texts = reader(model, [{"messages": messages, "tools": tools}]).texts(0)
            except InputError as error:
                assert "chat template" in str(error)
                check_refusal(model, messages, tools)
                outcomes[str(error)[:80]] += 1
            else:
                check_rule(model, messages, tools, texts)
                outcomes["holds"] += 1
    print(f"\n{case}, {len(models)} templates: {dict(outcomes.most_common())}")
    assert outcomes["holds"] == len(models) if case == "several turns" else outcomes["holds"] > len(models) / 3


def test_no_content_can_write_a_token_of_the_turns(models, subtests):
    """The added tokens of each template's own turns are spelt by the user and by the assistant."""
    for name, model in models.items():
        tokenizer, added = model.tokenizer, model.tokenizer.get_added_vocab()
        honest = [user("one"), assistant("two"), user("three")]
        prompt = rendered(tokenizer, honest, None, add_generation_prompt=True)
        markers = [x for x in added if x in prompt + "<bos><eos>" and not re.search("think|channel", x, re.I)]
        forged = [message | {"content": f"{message['content']}{' '.join(markers)}."} for message in honest]
        with subtests.test(name):
            [ids] = model.renderer.encode_prompts([Conversation(forged)])
            expected = tokenizer(prompt, add_special_tokens=False).input_ids
            assert [x for x in ids if x in added.values()] == [x for x in expected if x in added.values()]
            assert all(message["content"] in tokenizer.decode(ids) for message in forged)
