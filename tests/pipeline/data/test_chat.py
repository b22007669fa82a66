import pytest

from pipeline.data.chat import Renderer
from pipeline.errors import RowError, UsageError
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
    for prompt in (render.chat(CHAT), render.raw("Hello"), render.raw("<|start|>Hello")):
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
