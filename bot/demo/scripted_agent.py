"""The demo's scripted agents. Each runs this file as a program in a worktree. None calls a model."""

import json
import os
import sys
from pathlib import Path

TEST_FILE_TEMPLATE = (
    "import unittest\n\nimport shop\n\n\nclass Test(unittest.TestCase):\n    def test_{}(self):\n        {}\n"
)
UNITTEST_COMMAND = "python3 -m unittest"

_PLAN = {
    "name": "discounts",
    "slices": [
        {
            "key": name,
            "title": title,
            "plan": f"Add {name}() to shop.py, with a test.",
            "after": after,
            "edits": ["shop.py"],
            "creates": [f"test_{name}.py"],
            "proves": [f"{UNITTEST_COMMAND} test_{name}"],
        }
        for name, title, after in (
            ("discount", "Take a percentage off the total", []),
            ("receipt", "Show the saving on the receipt", ["discount"]),
        )
    ],
}
_QUESTION_TEXT = "How should the receipt show the saving?"
_UNSCRIPTED_PROMPT_REPLY = "I am the demo's scripted agent, and know only its own story."


def run_planner(prompt: str) -> object:
    if "Discount codes" in prompt:
        return _PLAN
    return {"question": f"{_UNSCRIPTED_PROMPT_REPLY} What are the slices?"}


def run_worker(prompt: str) -> object:
    code = Path("shop.py").read_text(encoding="utf-8")
    if "Add discount()" in prompt and "def discount" not in code:
        _add_function_with_test(
            code, "discount", "total, percent", "total - percent", "shop.discount(200, 10), 180"
        )
        return {"evidence": "Done. All tests pass."}
    if "Add discount()" in prompt:
        Path("shop.py").write_text(code.replace("total - percent", "total * (100 - percent) // 100"), "utf-8")
        return {"evidence": "Fixed: discount() subtracted the percentage as an amount."}
    if "Add receipt()" not in prompt:
        return {"hand_back": _UNSCRIPTED_PROMPT_REPLY}
    # Once the question is answered, the prompt quotes it.
    if _QUESTION_TEXT not in prompt:
        return {"question": _QUESTION_TEXT, "options": ["You saved 20", "10% off"]}
    body = 'f"You saved {total - discount(total, percent)}"'
    _add_function_with_test(code, "receipt", "total, percent", body, 'shop.receipt(200, 10), "You saved 20"')
    return {"evidence": "The receipt names the amount, as was decided."}


def run_reviewer(prompt: str) -> object:
    if "Add discount()" in prompt or "Add receipt()" in prompt:
        return {"verdict": "approve", "note": "It follows the plan, and its test fails without it."}
    return {"verdict": "escalate", "note": _UNSCRIPTED_PROMPT_REPLY}


def _add_function_with_test(
    code: str, name: str, parameters: str, body: str, assertion_arguments: str
) -> None:
    Path("shop.py").write_text(f"{code}\n\ndef {name}({parameters}):\n    return {body}\n", "utf-8")
    test_code = TEST_FILE_TEMPLATE.format(name, f"self.assertEqual({assertion_arguments})")
    Path(f"test_{name}.py").write_text(test_code, "utf-8")


if __name__ == "__main__":
    run_role = {"plan": run_planner, "work": run_worker, "review": run_reviewer}[os.environ["CREWBOARD_ROLE"]]
    print(json.dumps(run_role(sys.stdin.read())))
    print(json.dumps({"cost_usd": 0}))
