import pytest

from pipeline.data.chat import Renderer
from pipeline.data.sample import Sample
from pipeline.errors import RowError, UsageError
from pipeline.model.tokenizer import load_tokenizer
from pipeline.rules import RULES_BY_VERSION
from tests.support.sources import user
from tests.support.tiny import START, tiny_tokenizer

CHAT = [{"role": "system", "content": "Grüße <b>"}, {"role": "user", "content": "{{ 7*7 }}"}]


def renderer(template, **arguments):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = template
    return Renderer(tokenizer, arguments)


def test_a_template_renders_as_it_does_in_transformers():
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = """{{ bos_token }}
    {% set seen = namespace(count=0) %}
    {% for m in messages %}
        {% if loop.index > 5 %}{% break %}{% endif %}
        {% set seen.count = seen.count + 1 %}
        {% generation %}{{ m | tojson }}{{ m | tojson(indent=1) }}{% endgeneration %}
    {% endfor %}
    {{ seen.count }} {{ tools is none }} {{ think }} {{ add_generation_prompt }}{{ eos_token }}
"""
    options = {"add_generation_prompt": True, "think": False}
    prompt = Renderer(tokenizer, {"think": False}).chat(CHAT)
    assert prompt.text == tokenizer.apply_chat_template(CHAT, tokenize=False, **options)
    assert prompt.tokens == tokenizer.apply_chat_template(CHAT, return_dict=False, **options)


def test_there_is_one_start_token_whoever_writes_it():
    render = Renderer(tiny_tokenizer(), {})
    for prompt in (render.chat(CHAT), *(render.first_prompt(Sample("", text=t)) for t in ("Hello", "<|start|>Hello"))):
        assert (prompt.tokens[0], prompt.tokens.count(START)) == (START, 1)


def test_a_template_sees_a_fixed_date_that_can_be_set():
    template = "{{ date_string if date_string is defined else strftime_now('%d %b %Y %H:%M') }}"
    assert renderer(template).chat(CHAT).text == "26 Jul 2024 00:00"
    assert renderer(template, now="2027-01-02").chat(CHAT).text == "02 Jan 2027 00:00"
    assert renderer(template, date_string="today").chat(CHAT).text == "today"


def test_a_template_has_no_randomness():
    assert {renderer("{{ range(1000) | random }}{{ lipsum is defined }}").chat(CHAT).text for _ in range(3)} == {
        "0False"
    }


@pytest.mark.parametrize(
    "template", ["{{ raise_exception('no system role') }}", "{{ messages.pop() }}", "{{ 1 // 0 }}"]
)
def test_a_template_that_fails_on_a_row_gives_that_rows_error(template):
    with pytest.raises(RowError, match=r"^bad_chat: "):
        renderer(template).chat(CHAT)


@pytest.mark.parametrize(("template", "message"), [(None, "dataset.chat=false"), ("{% if %}", "broken at line 1")])
def test_a_missing_or_broken_template_is_refused(template, message):
    with pytest.raises(UsageError, match=message):
        renderer(template).check_template()


def test_an_argument_that_the_template_never_reads_gets_a_warning(caplog):
    renderer("{{ used }}", used=1, unused=2).check_template()
    assert [record.args for record in caplog.records] == [("unused",)]


def test_a_chat_with_tools_gets_the_template_that_the_model_has_for_them(tmp_path):
    theirs, tools = tiny_tokenizer(), [{"name": "f"}]
    theirs.chat_template = {"default": "plain", "tool_use": "{{ tools | tojson }}"}
    theirs.save_pretrained(tmp_path)
    ours = Renderer(load_tokenizer(tmp_path), {})
    for arguments in ({}, {"tools": tools}):
        expected = theirs.apply_chat_template(CHAT, tokenize=False, **arguments)
        assert ours.first_prompt(Sample("", [CHAT], template_args=arguments)).text == expected
    assert Renderer(load_tokenizer(tmp_path), {"tools": tools}, RULES_BY_VERSION[1]).chat(CHAT).text == "plain"


@pytest.mark.parametrize("sample", [Sample("", [[user("word " * 3_000_000)]]), Sample("", text="漢" * 5_000_000)])
def test_a_huge_prompt_is_refused_once_a_contexts_worth_is_encoded(sample, monkeypatch):
    tokenizer, encoded = tiny_tokenizer(), []
    encode = tokenizer.encode
    monkeypatch.setattr(tokenizer, "encode", lambda text, **options: encoded.append(text) or encode(text, **options))
    with pytest.raises(RowError, match=r"^prompt_too_long: the prompt has [\d,]+ characters"):
        Renderer(tokenizer, {}, context=8192).first_prompt(sample)
    assert sum(map(len, encoded)) < 100_000


def test_a_long_text_of_few_tokens_still_fits():
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["-" * 50])
    assert len(Renderer(tokenizer, {}, context=4002).first_prompt(Sample("", text="-" * 200_000)).tokens) == 4001
