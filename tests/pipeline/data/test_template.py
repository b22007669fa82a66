import pytest

from pipeline.errors import UsageError

ROW = {"Product Name": "{{ 7*7 }} <b>", "order": {"items": ["é", 2], "none": None}, "ok": True, "note": None}
ROW["Range"] = "wide"


@pytest.mark.parametrize(
    ("template", "prompt"),
    [
        ("{{ product_name }}\n", "{{ 7*7 }} <b>\n"),
        ("{{ row['product name'] }}", "{{ 7*7 }} <b>"),
        ("{{ order.items | join('+') }} {{ order.items }} {{ ok }}", 'é+2 ["é", 2] true'),
        ("{% if note %}{{ note }}{% endif %}{{ note | default('-') }}", "-"),
        ("{{ row | tojson | truncate(18, true, '', 0) }}", '{"Product Name": "'),
        ("{{ range }}", "wide"),
        ("a {{ note }}", "bad_template"),
        ("a {{ order.none }}", "bad_template"),
        ("a {{ product_name.upper }}", "bad_template"),
        ("a {{ 1 // (ok - 1) }}", "bad_template"),
    ],
)
def test_a_template_makes_the_prompt_or_that_rows_error(read, template, prompt):
    assert read([ROW], template=template).prompts == [prompt]


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ prodct }}", "names 'prodct'.* It has: Product Name, order"),
        ("{{ row['Price €'] }}", "names 'Price €'"),
        ("Describe {product_name}", "names no column"),
        ("{{ ok", "broken at line 1"),
        pytest.param("{{ " + "(" * 500 + "ok" + ")" * 500 + " }}", "nests too deeply", id="brackets"),
        pytest.param("{% for a in ok %}" * 21 + "{% endfor %}" * 21, "nests too deeply", id="loops"),
        ("{{ ok.__class__ }}", "sandbox"),
        ("{{ order.items.append(1) }}", "sandbox"),
        ("{{ product_name * 10**12 }}", "more than 16,777,216 characters"),
        ("{{ ok }}{{ 9 ** (9 ** 9) }}", "more than 16,777,216 characters"),
        ("{% for i in 'a' * 99999 %}{{ product_name * 9999 }}{% endfor %}", "more than 16,777,216 characters"),
    ],
)
def test_a_template_that_cannot_serve_is_refused(read, template, message):
    with pytest.raises(UsageError, match=message):
        read([ROW], template=template)
