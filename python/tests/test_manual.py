import re
from pathlib import Path


def test_the_manuals_example_runs():
    manual = (Path(__file__).parents[2] / "docs" / "python.md").read_text(encoding="utf-8")
    (example,) = re.findall(r"```python\n(.*?)```", manual, re.DOTALL)
    exec(example, {})  # noqa: S102 (it is our own manual)
