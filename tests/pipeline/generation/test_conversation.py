"""A conversation, with a renderer that joins the messages and an engine that the test plays."""

from pipeline.data.chat import Prompt
from pipeline.data.sample import Sample
from pipeline.engine.request import Completion
from pipeline.errors import RowError
from pipeline.generation.conversation import Conversation


class Joiner:
    def first_prompt(self, sample):
        return self.chat(sample.turns[0], sample)

    def chat(self, messages, sample):
        text = "|".join(message["content"] for message in messages)
        if "bad" in text:
            raise RowError("template", "refused")
        return Prompt(text, list(text.encode()))


def conversation_of(*questions, **sample):
    turns = [[{"role": "user", "content": question}] for question in questions]
    return Conversation(7, Sample("id", turns, **sample), 0, {"n": 2}, Joiner())


def answer_all(conversation, requests):
    """Each child answers with its own number. Returns the records by child and turn."""
    for request in requests:
        while request:
            request = conversation.proceed(Completion(request.key, "stop", [1], f" {request.key.child} "))
    assert len(conversation.records) == conversation.size
    assert not list(conversation.in_flight)
    return {(record.child, record.turn): record for record in conversation.records}


def test_a_turn_that_cannot_be_rendered_holds_the_error_and_the_later_ones_point_to_it():
    conversation = conversation_of("a", "b", "bad", "d")
    records = answer_all(conversation, conversation.begin())
    assert [records[1, turn].prompt for turn in range(4)] == ["a", "a|1|b", "", ""]
    codes = [(records[1, turn].error or "").partition(":")[0] for turn in range(4)]
    assert codes == ["", "", "template", "earlier_turn"]


def test_a_child_goes_on_after_the_turns_that_an_earlier_run_with_its_numerics_has():
    tops = [[{"token_id": 5, "logprob": -0.5}]]
    stored = {"text": "old", "token_ids": [5], "logprobs": [-0.5], "top_logprobs": tops, "finish_reason": "length"}
    reusable = {"ours": [{"child": 0, "turn": 0, **stored}], "other": [{"child": 1, "turn": 0, **stored}]}
    conversation = conversation_of("a", "b", reusable=reusable)
    requests = conversation.begin(numerics="ours")
    assert [(request.key.child, request.key.turn) for request in requests] == [(0, 1), (1, 0)]
    records = answer_all(conversation, requests)
    assert conversation.reused == 1
    assert stored.items() <= records[0, 0]._asdict().items()
    assert records[0, 1].prompt == "a|old|b"
