"""The form in which a session keeps a conversation for `previous_response_id`."""

import json
from typing import NamedTuple, Self

from jaxrl_llm.data.conversations import IMAGES, Message, images_in
from jaxrl_llm.models.vision.images import Image
from jaxrl_llm.serving.request_images import held_bytes


class StoredConversation(NamedTuple):
    """A conversation as JSON, in which each image is its id, and the images themselves."""

    text: str
    images: dict[int, Image]

    @classmethod
    def of(cls, messages: list[Message]) -> Self:
        """Return the stored form of normalised messages."""
        text = json.dumps(messages, default=lambda image: image.id)
        return cls(text, {image.id: image for image in images_in(messages)})

    @property
    def size(self) -> int:
        """Return about how many bytes the conversation keeps in memory."""
        return len(self.text) + held_bytes(list(self.images.values()))

    def messages(self) -> list[Message]:
        """Return a new copy of the messages."""
        messages = json.loads(self.text)
        for message in messages:
            if IMAGES in message:
                message[IMAGES] = [self.images[image_id] for image_id in message[IMAGES]]
        return messages
