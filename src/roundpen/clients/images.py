"""Fitting a request's images to a server's limits. The pictures in the history keep their full size."""

import hashlib
import io
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self
from weakref import WeakKeyDictionary

from roundpen.clients.failures import Failure
from roundpen.core.messages import AssistantMessage, Image, Message, ToolMessage, UserMessage

if TYPE_CHECKING:
    import PIL.Image

#: In base64 this is 5 MB, the lowest limit on one image that a provider is known to have.
LARGEST_FILE = 3_750_000
SMALLEST_SIDE = 128

_ABOUT_IMAGES = re.compile(r"(?<![\w/-])(?:image|(?:vision|multi-?modal)(?! model))", re.IGNORECASE)
_TOO_MANY = re.compile(
    r"too many|number of images|(?:\b\d+|\bone|single|multiple) image|images? (?:count|per)", re.IGNORECASE
)
_STATED_COUNT = re.compile(
    r"(?:at most|up to|more than|only|max\w*|limit\w*)\D{0,30}?(?<![\w.])(\d+)", re.IGNORECASE
)
_TOO_LARGE = re.compile(r"exceed|too (?:large|big|high)|(?:larg|great)er than|at most|\bmax", re.IGNORECASE)
_STATED_SIDE = re.compile(r"(\d+) ?(?:pixels|px)")
_REFUSED = re.compile(
    r"(?:invalid|process|load|decode) image|(?:not |n't |un|only )support|not allowed|dimension|pixels|resolution",
    re.IGNORECASE,
)
# Only a statement about all images shows that a model cannot see. "Animated images" are not all images, and
# nor are "images in this format", so nothing but the model may qualify the word.
_ALL_IMAGES = r"[`'\"]?(?:images|image_url|image inputs?|(?:vision|multi-?modal)(?: inputs?)?)[`'\"]?"
_UNQUALIFIED = r"(?: yet| (?:by|for|with|on|in) (?:\S+ ){0,2}models?\b.*)?\s*(?:[.,;:!-]|$)"
_NO_VISION = re.compile(
    rf"(?:not|n't|found that) support {_ALL_IMAGES}{_UNQUALIFIED}"
    rf"|(?:^|[.:] ){_ALL_IMAGES} (?:is |are )?(?:not |un|only )(?:supported|enabled){_UNQUALIFIED}"
    r"|(?:not an?|only supported (?:by|for|with)) (?:vision|multi-?modal)"
    r"|unknown variant .image_url|content must be a string",
    re.IGNORECASE,
)

# Each picture is scaled once, and its small copy lives as long as the picture does.
_scaled: WeakKeyDictionary[Image, tuple[int, Image]] = WeakKeyDictionary()


@dataclass(frozen=True)
class ImageLimits:
    """The defaults meet every limit on size that the large providers state. A `count` of 0 means no vision."""

    count: int = 100
    side: int = 2000
    total_bytes: int = 15_000_000
    #: Digests of the images that the server has refused.
    refused: frozenset[str] = frozenset()

    def apply(self, messages: Sequence[Message]) -> list[Message]:
        """Scale the images down, and put a note in place of the oldest where there are too many."""
        fitted: list[Message] = []
        count = size = 0
        for message in reversed(messages):
            if not isinstance(message, UserMessage | ToolMessage) or not message.images:
                fitted.append(message)
                continue
            kept: list[Image] = []
            reasons: dict[str, None] = {}
            for image in reversed(message.images):
                if not self.count:
                    reasons["this model cannot see images"] = None
                elif count >= self.count or size > self.total_bytes:
                    reasons["the request has room only for newer ones"] = None
                elif (small := _fit(image, self.side)) is None:
                    reasons["it is too large to be scaled down"] = None
                elif self.refused and _digest(small) in self.refused:
                    reasons["the server refused it"] = None
                elif (size := size + len(small.data)) > self.total_bytes and count:
                    reasons["the request has room only for newer ones"] = None
                else:
                    count += 1
                    kept.insert(0, small)
            content = message.content + "".join(f"\n[An image is left out here: {why}.]" for why in reasons)
            fitted.append(message.model_copy(update={"content": content, "images": tuple(kept)}))
        return fitted[::-1]

    def after(self, failure: Failure, sent: Sequence[Message]) -> Self:
        """The limits that a refusal of the messages `sent` shows. Any other failure changes nothing."""
        if not (images := images_in(sent)):
            return self
        size = sum(len(image.data) for image in images)
        if failure.too_many_bytes and size > sum(len(message.content) for message in sent):
            if len(images) > 1:
                return replace(self, total_bytes=min(self.total_bytes, size // 2))
            return self._smaller("", images)
        # A sentence about something else may hold the same words, so only those about images are read.
        sentences = re.split(r"(?<=[.!?])\s", failure.message)
        said = " ".join(filter(_ABOUT_IMAGES.search, sentences))
        if _TOO_MANY.search(said) and (count := _allowed_count(failure.message, len(images))) is not None:
            return replace(self, count=min(self.count, count))
        if _TOO_LARGE.search(said) and not (failure.overflow or failure.transient):
            return self._smaller(said, images)
        if _NO_VISION.search(failure.message):
            return replace(self, count=0)
        if _REFUSED.search(said):
            return replace(self, refused=self.refused | set(map(_digest, _suspects(sent))))
        return self

    def _smaller(self, said: str, images: Sequence[Image]) -> Self:
        sides = [max(picture.size) if (picture := _open(image)) else 0 for image in images]
        stated = [side for side in map(int, _STATED_SIDE.findall(said)) if side < max(sides)]
        if (side := max(stated, default=max(sides) // 2)) >= SMALLEST_SIDE:
            return replace(self, side=min(self.side, side))
        largest = max(images, key=lambda image: len(image.data))
        return replace(self, refused=self.refused | {_digest(largest)})


def images_in(messages: Sequence[Message]) -> list[Image]:
    return [
        image for each in messages if isinstance(each, UserMessage | ToolMessage) for image in each.images
    ]


def _allowed_count(message: str, sent: int) -> int | None:
    """The number that the refusal states, or else a guess. A refusal of a single image is not about their count."""
    stated = [count for count in map(int, _STATED_COUNT.findall(message)) if count < sent]
    return max(stated, default=(sent + 1) // 2 if sent > 1 else None)


def _suspects(sent: Sequence[Message]) -> list[Image]:
    """The images that do not open here either, or else those that the model has not yet replied to, or all."""
    replies = [index for index, message in enumerate(sent) if isinstance(message, AssistantMessage)]
    images = images_in(sent)
    return [i for i in images if _open(i) is None] or images_in(sent[max(replies, default=0) :]) or images


def _digest(image: Image) -> str:
    return hashlib.sha256(image.data).hexdigest()


def _open(image: Image) -> "PIL.Image.Image | None":
    """Read an image's header. It may come from a sandbox, so only the formats that models take are tried."""
    import PIL.Image

    try:
        return PIL.Image.open(io.BytesIO(image.data), formats=("PNG", "JPEG", "GIF", "WEBP"))
    except (OSError, ValueError, PIL.Image.DecompressionBombError, PIL.Image.DecompressionBombWarning):
        return None


def _fit(image: Image, side: int) -> Image | None:
    """The image within `side` pixels and `LARGEST_FILE`. One that does not open is for the server to judge."""
    if (known := _scaled.get(image)) and known[0] == side:
        return known[1]
    picture = _open(image)
    if len(image.data) <= LARGEST_FILE and (picture is None or max(picture.size) <= side):
        return image
    try:
        small = _scale(picture, side) if picture else None
    except (OSError, ValueError, SyntaxError):  # Pillow reports a broken PNG as a SyntaxError
        return None
    if small:
        _scaled[image] = side, small
    return small


def _scale(picture: "PIL.Image.Image", side: int) -> Image:
    """PNG keeps a chart's text sharp. JPEG is for photographs, and for whatever is too large as PNG."""
    import PIL.Image
    import PIL.ImageOps

    kind = "JPEG" if picture.format == "JPEG" else "PNG"
    upright = PIL.ImageOps.exif_transpose(picture).convert("RGBA")
    upright.thumbnail((side, side))
    on_white = PIL.Image.new("RGB", upright.size, "white")
    on_white.paste(upright, mask=upright)
    on_white.save(file := io.BytesIO(), kind, quality=85)
    if file.tell() > LARGEST_FILE:
        on_white.save(file := io.BytesIO(), kind := "JPEG", quality=75)
    return Image(data=file.getvalue(), media_type=f"image/{kind.lower()}")
