"""An agent that sends images through the stock OpenAI client, trained on a tiny vision-language model."""

import base64

import openai
import pictures
import pytest
import tiny
from agent_harnesses import score, watched
from pictures import picture, saved
from reports import embedded

from jaxrl_llm.kernels import Origin
from jaxrl_llm.models.vision.images import read_image
from jaxrl_llm.report.page import write_report

SHOWN = picture(5, 40, 10)


def looker(base_url, api_key, model, prompt):
    url = "data:image/png;base64," + base64.b64encode(saved(SHOWN)).decode()
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "and?"}]
    with openai.OpenAI(base_url=base_url, api_key=api_key) as client:
        first = client.chat.completions.create(model=model, messages=prompt).choices[0].message
        messages = [*prompt, first, {"role": "user", "content": parts}]
        return score(client.chat.completions.create(model=model, messages=messages).choices[0].message.content)


@pytest.mark.slow
def test_an_agent_is_trained_with_its_rows_images_and_its_own(job, tmp_path):
    picture(1).save(tmp_path / "a.jpg")
    rows = [{"prompt": "is <image> red?", "image": picture(0)}, {"prompt": "what?", "image": str(tmp_path / "a.jpg")}]
    job |= {"model": str(pictures.write_model(tmp_path / "seeing")), "data": {"train": rows, "shuffle": False}}
    job |= {"rollout": {"group_size": 4, "max_new_tokens": 64}, "episode": {"max_turn_tokens": 3}}
    job |= {"reward": None, "steps": 1}
    run, (batch,) = watched(job, agent=looker, output=tmp_path / "run")
    assert batch.positions is None  # Each call continues the row's tokens, so nothing branches.
    assert set(batch.tokens[batch.tokens < 0].tolist()) == {read_image(SHOWN).id}
    shown = batch.tokens == read_image(SHOWN).id
    assert (shown.sum(-1) == 12).all()  # It has 2 tiles and one for the whole, of 4 tokens each.
    assert (batch.origin[shown] == Origin.INSERTED).all()
    assert run.metrics[0]["sampler_gap"] < 1e-4
    assert run.metrics[0]["grad_norm"] > 0

    names = [repr(read_image(image)) for image in (rows[0]["image"], SHOWN, rows[1]["image"])]
    assert tiny.lines(tmp_path / "run/samples.jsonl")[0]["messages"][0][1]["image_parts"] == [names[1]]
    write_report([str(tmp_path / "run")], str(tmp_path / "report.html"))
    assert list(dict(embedded(tmp_path / "report.html")["runs"][0]["samples"]["thumbnails"])) == names
