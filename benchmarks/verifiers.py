"""The verifiers' agreement with published labels and a peer, and their speed: verifiers.py PART DATA_FOLDER.

PART is math, ifeval, language, gym or hostile.
`ifeval` needs lm_eval, langdetect, immutabledict, and nltk with punkt_tab.
"""

import collections
import importlib.util
import json
import logging
import random
import sys
import time
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jaxrl_llm import rewards
from jaxrl_llm.data import gym
from jaxrl_llm.data.tasks import gym_tasks
from jaxrl_llm.errors import ConfigError
from jaxrl_llm.rewards import response_text
from jaxrl_llm.rewards.verifiers import instructions as ifeval
from jaxrl_llm.rewards.verifiers import self_assessment

MODELS = ("6b_finetuning", "6b_verification", "175b_finetuning", "175b_verification")


def read(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def timed(function: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
    start = time.perf_counter()
    return function(*arguments), time.perf_counter() - start


def math(folder: Path) -> None:
    gsm8k, math500 = read(folder / "gsm8k/example_model_solutions.jsonl"), read(folder / "math500/test.jsonl")
    solutions = [(row[m]["solution"], row["ground_truth"], row[m]["is_correct"]) for row in gsm8k for m in MODELS]
    others = [(a, b) for shift in range(1, 5) for a, b in zip(math500, math500[shift:] + math500[:shift], strict=True)]
    sets = {
        "GSM8K, model solutions": solutions,
        "The same, as prose": [(s.replace("\nA: ", "\nSo that makes "), gold, label) for s, gold, label in solutions],
        "MATH-500, own solution": [(row["solution"], row["answer"], True) for row in math500],
        "MATH-500, another's": [(a["solution"], b["answer"], False) for a, b in others if a["answer"] != b["answer"]],
    }
    print(f"Starting the workers: {timed(rewards.math_answer, [f'So {n}' for n in range(16)], [1] * 16)[1]:.1f} s")
    for name, cases in sets.items():
        responses, golds, labels = zip(*cases, strict=True)
        scores, seconds = timed(rewards.math_answer, responses, golds)
        wrong = [(case, score) for case, score in zip(cases, scores, strict=True) if score != case[2]]
        print(f"{name}: {len(labels) - len(wrong)} of {len(labels)} agree, {len(labels) / seconds:,.0f} a second")
        for (response, gold, label), score in wrong:
            print(
                f"    {score} for {response_text.last_box(response) or response[-60:]!r}, "
                f"gold {gold[-30:]!r}, label {label}"
            )


def replies(folder: Path) -> list[str]:
    chats = json.loads((folder / "llamafactory/kto_en_demo.json").read_text())
    pairs = json.loads((folder / "llamafactory/dpo_en_demo.json").read_text())
    texts = [row["messages"][-1]["content"] for row in chats]
    return [each.strip() for each in texts + [row[side]["value"] for row in pairs for side in ("chosen", "rejected")]]


def edited(reply: str, arguments: dict[str, Any], chance: random.Random) -> str:
    """Changed so that an instruction is sometimes followed, sometimes nearly so."""
    asked = [x for value in arguments.values() for x in (value if isinstance(value, list) else [value])]
    words = [x for x in asked if isinstance(x, str) and x not in ("at least", "less than")] or ["tea"]
    paragraphs = reply.split("\n\n")[: chance.randint(1, 7)]
    marks = ["<<A title>>", "<< >>", "[name] " * 4, "*a* **b** * *", "* a\n- b\n**c**", "My answer is no.", *words]
    edits = [
        *(reply.upper(), reply.lower(), f'"{reply}"', reply.replace(",", "")),
        *(divider.join(paragraphs) for divider in ("\n***\n", "\n******\n")),
        *(f"```json\n{json.dumps(paragraphs)}\n```", f"{words[0]} {reply}", f"{reply} {' '.join(words)}"),
        "\n\n".join(f"{words[0]} {number} {paragraph}" for number, paragraph in enumerate(paragraphs)),
        "\n".join([*paragraphs, *chance.choices(marks, k=4)]),
    ]
    return chance.choice(edits).strip()


def peer_instructions() -> dict[str, Any]:
    import langdetect
    import nltk

    nltk.data.find("tokenizers/punkt_tab")  # or the peer would download it
    langdetect.DetectorFactory.seed = 0
    logging.disable()
    root = Path(importlib.util.find_spec("lm_eval").origin).parent
    for name in ("", ".tasks", ".tasks.ifeval"):  # without the packages' own imports
        module = sys.modules[f"lm_eval{name}"] = types.ModuleType(f"lm_eval{name}")
        module.__path__ = [str(root.joinpath(*name.split(".")))]
    return importlib.import_module("lm_eval.tasks.ifeval.instructions_registry").INSTRUCTION_DICT


def instructions(folder: Path) -> None:
    """Each instruction of each row, on 20 models' replies and 40 edited ones."""
    peer, texts, chance = peer_instructions(), replies(folder), random.Random(0)
    random.seed(0)
    counts: dict[str, collections.Counter] = collections.defaultdict(collections.Counter)
    for row in read(folder / "ifeval/en_input_data.jsonl"):
        for name, arguments in zip(row["instruction_id_list"], row["kwargs"], strict=True):
            checker = peer[name := name.removeprefix("en:")](name)
            checker.build_description(**arguments)
            cases = chance.sample(texts, 20) + [edited(each, arguments, chance) for each in chance.sample(texts, 40)]
            for case, ours in zip(cases, rewards.constraints(cases, [[name]] * 60, [[arguments]] * 60), strict=True):
                theirs = bool(case and checker.check_following(case))
                for key in (name, "all"):
                    counts[key].update(verdicts=1, followed=theirs, differ=int(ours != theirs))
    for name, count in sorted(counts.items()):
        print(name, dict(count))


def language(folder: Path) -> None:
    """On English solutions, of which every word should count."""
    for name, question, solution in (("gsm8k", "question", "answer"), ("math500", "problem", "solution")):
        rows = read(folder / name / "test.jsonl")
        prompts, responses = [row[question] for row in rows], [f"<think>{row[solution]}</think>" for row in rows]
        for settings in ({}, {"think_in": "en"}, {"think_in": "en", "span": 8}, {"think_in": "en", "span": 1}):
            shares = [x for x in rewards.language_consistency(prompts, responses, **settings) if x is not None]
            print(f"{name} {settings}: mean share {sum(shares) / len(shares):.3f} of {len(shares)}")


def tasks(_: Path) -> None:
    """Four rows of each task, answered rightly and with nonsense."""
    for name in sorted(gym._catalogue()):
        try:
            rows = gym_tasks(name, size=4)
        except ConfigError as error:
            print(error)
            continue
        entries, golds = [row["gym_task"] for row in rows], [row["gym_solution"] for row in rows]
        right = [] if None in golds else rewards.gym_answer(golds, entries)
        nonsense = rewards.gym_answer(["no idea"] * 4, entries)
        print(name, "right:", right, "nonsense:", nonsense, *set(nonsense.notes))


def hostile(_: Path) -> None:
    """The slowest text for each reader that runs outside a worker, at two sizes."""
    units = [
        *' \n[<*$`1.,-#{("aA',
        "<<",
        "\\[",
        "\\(",
        "$a ",
        "\\boxed{",
        "\\boxed ",
        "<think>",
        "<answer>",
        "\n ",
        "a.",
    ]
    units += [
        "1,000",
        ",000",
        "\u0316\u0301",
        "Answer: ",
        "answer is ",
        "\\text{",
        "####",
        "^11",
        "e1",
        "A) ",
        "a-",
        "```",
    ]
    arguments = {int: 1, str: "en", list: ["en"], ifeval.Relation: "at least"}
    kwargs = [
        {key: arguments[kind] for key, kind in test.__annotations__.items() if kind in arguments and key != "text"}
        for test in ifeval.INSTRUCTIONS.values()
    ]
    readers: dict[str, Callable[[str], Any]] = {
        "exact_match": lambda x: rewards.exact_match([x], ["a"]),
        "math_answer": lambda x: rewards.math_answer([x], [None]),
        "multiple_choice": lambda x: rewards.multiple_choice([x, f"Answer: A) {x}"], ["A"] * 2),
        "box_iou": lambda x: rewards.box_iou([x], [[0, 0, 1, 1]]),
        "object_count": lambda x: rewards.object_count([x], [1]),
        "cluster": lambda x: [self_assessment._final_answer(each, False) for each in (x, f"<answer>{x}</answer>")],
        "think_format": lambda x: rewards.think_format([f"</think>{x}"], answer_block=True),
        "language_consistency": lambda x: rewards.language_consistency([""], [f"<think>{x}"], think_in="en"),
        "magistral_reward": lambda x: rewards.magistral_reward(
            [""], [f"</think>```{x}```"], None, [{"a": 1}], code_reward="a"
        ),
        "constraints": lambda x: rewards.constraints([x], [list(ifeval.INSTRUCTIONS)], [kwargs]),
        "continuation": lambda x: rewards.continuation([x], ["a"]),
        "self_evaluation": lambda x: rewards.self_evaluation(
            [f"{response_text.POST_COMPLETION}{x}</reward>"], [{"a": 1}]
        ),
    }
    for name, reader in readers.items():
        reader("a")

        def seconds(unit: str, size: int, reader: Callable[[str], Any] = reader) -> float:
            return timed(reader, "1" + unit * (size // len(unit)) + "0x")[1]

        worst = max(units, key=lambda unit: seconds(unit, 50_000))
        print(f"{name} on {worst!a}: {seconds(worst, 100_000):.3f} s for 1e5, {seconds(worst, 10**6):.3f} s for 1e6")


if __name__ == "__main__":
    parts = {"math": math, "ifeval": instructions, "language": language, "gym": tasks, "hostile": hostile}
    parts[sys.argv[1]](Path(sys.argv[2]))
