import subprocess
import sys

from pipeline.grading.grader_config import MathConfig
from tests.support.grading import column, graded, stored_run, summary_of

# The right answer, the model's text, what is extracted, and the score.
CASES = [
    ("She sells 9 eggs at $2 each.\n#### 18", "9 * 2 = 18, so she makes $18.00 a day.", "18", 1),
    ("1,000", r"So \boxed{10^3}.", "1000", 1),
    (0.5, r"The answer is $\frac{2}{4}$.", "0.5", 1),
    (r"\frac12", "The answer is 0.50", "0.5", 1),
    (-1e-05, "The answer is -0.00001", "-0.00001", 1),
    (r"2\sqrt{3}", r"\boxed{\sqrt{12}}", "2*sqrt(3)", 1),
    (r"2\sqrt{3}", r"\boxed{2}", "2", 0),
    (r"Hence $\boxed{x^2+2x+1}$.", r"\boxed{(x+1)^2}", "(x + 1)**2", 1),
    ("[1, 2)", r"\boxed{[1,2]}", "Interval(1, 2)", 0),
    (["3", "1/3"], r"\boxed{\dfrac{1}{3}}", "1/3", 1),
    (2, r"\boxed{x = \frac{4}{2}}", "2", 1),
    ("2^{20000}", r"\boxed{2^{20000}}", "2**20000", 1),
    (7, "I do not know.", None, 0),
    (7, "", None, 0),
]


def test_answers_are_compared_by_value(tmp_path):
    graded(stored_run(tmp_path, [({"answer": right}, [text]) for right, text, _, _ in CASES]), MathConfig())
    assert list(zip(column(tmp_path, "extracted"), column(tmp_path, "score"), strict=True)) == [c[2:] for c in CASES]


def test_spellings_of_an_extracted_formula_vote_together(tmp_path):
    answers = [f"A: {formula}\nor maybe 9" for formula in ("3", r"\sqrt{8}", r"2\sqrt2", "5")]
    graded(stored_run(tmp_path, [({"answer": r"2\sqrt{2}"}, answers)]), MathConfig(extract="A: (.*)"))
    assert (column(tmp_path, "score"), summary_of(tmp_path)["maj@4"]) == ([0, 1, 1, 0], 1)


def test_no_code_reaches_sympys_eval_whatever_math_verify_lets_through(tmp_path):
    script = """
import sys, sympy
code = f"open({sys.argv[1]!r}, 'w')"
def ran():
    try:
        sympy.sympify(code)
    except ValueError:
        return False
    return True
before = ran()
from pipeline.grading.math_grader import MathGrader
print(before, ran(), sympy.sympify("2 * (1.5e3 + 1/2)"))
"""
    said = subprocess.check_output([sys.executable, "-c", script, tmp_path / "mark"], text=True)
    assert said.split() == ["True", "False", "3001.00000000000"]
