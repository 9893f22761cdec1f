"""A request with an image is refused, and never answered as if it had none."""

import pytest
from PIL import Image

from tests.harness import in_engine


def ask(llm):
    from vllm import SamplingParams

    image, params = Image.new("RGB", (28, 28)), SamplingParams(max_tokens=1)
    parts = [{"type": "text", "text": "What is this?"}, {"type": "image_pil", "image_pil": image}]
    with pytest.raises(ValueError, match="not a multimodal model"):
        llm.chat([{"role": "user", "content": parts}], params)
    with pytest.raises(ValueError, match="text-only"):
        llm.generate({"prompt": "What is this?", "multi_modal_data": {"image": image}}, params)
    return len(llm.chat([{"role": "user", "content": parts[:1]}], params)[0].outputs[0].token_ids)


def test_an_image_is_refused_and_text_is_still_served(checkpoint):
    assert in_engine(ask, checkpoint(model="v4.1")) == 1
