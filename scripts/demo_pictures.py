"""Draws the pictures that the demo model learns from."""

from __future__ import annotations

import colorsys
import math
import random

from PIL import Image, ImageDraw

Colour = tuple[int, ...]
_CANVAS = 256


class Pen:
    """Draws a figure that spans -1 to 1, at a random place and size."""

    def __init__(self, seed: int) -> None:
        self.random = random.Random(seed)
        self.picture = Image.new("RGB", (_CANVAS, _CANVAS))
        self.draw = ImageDraw.Draw(self.picture)
        self.size = _CANVAS * self.random.uniform(0.32, 0.42)
        self.x, self.y = (_CANVAS * self.random.uniform(0.44, 0.56) for _ in range(2))

    def colour(self, hue: tuple[float, float], saturation: float, value: float) -> Colour:
        return tuple(round(255 * c) for c in colorsys.hsv_to_rgb(self.random.uniform(*hue) % 1, saturation, value))

    def at(self, *coordinates: float) -> list[float]:
        return [(self.y if i % 2 else self.x) + c * self.size for i, c in enumerate(coordinates)]

    def backdrop(self, sky: Colour, ground: Colour | None = None, horizon: float = 0.7) -> None:
        self.draw.rectangle((0, 0, _CANVAS, _CANVAS), sky)
        if ground:
            self.draw.rectangle((0, self.at(0, horizon)[1], _CANVAS, _CANVAS), ground)

    def landscape(self) -> None:
        self.backdrop(self.colour((0.52, 0.62), 0.35, 0.98), self.colour((0.22, 0.33), 0.55, 0.75))

    def disc(self, x: float, y: float, radius: float, colour: Colour) -> None:
        self.draw.ellipse(self.at(x - radius, y - radius, x + radius, y + radius), colour)

    def box(self, colour: Colour, *corners: float) -> None:
        self.draw.rectangle(self.at(*corners), colour)

    def shape(self, colour: Colour, *corners: float) -> None:
        self.draw.polygon(self.at(*corners), colour)


def smiley(pen: Pen) -> None:
    pen.backdrop(pen.colour((0.45, 0.95), 0.45, 0.8))
    pen.disc(0, 0, 1, pen.colour((0.11, 0.16), 0.85, 1))
    for side in (-1, 1):
        pen.disc(0.36 * side, -0.28, 0.14, (40, 25, 20))
    pen.draw.arc(pen.at(-0.62, -0.55, 0.62, 0.68), 25, 155, (40, 25, 20), round(0.14 * pen.size))


def house(pen: Pen) -> None:
    pen.landscape()
    pen.box(pen.colour((0.05, 0.17), 0.25, 1), -0.75, -0.1, 0.75, 0.9)
    pen.shape(pen.colour((-0.04, 0.05), 0.8, 0.75), -1, -0.1, 0, -1, 1, -0.1)
    side = pen.random.choice((-1, 1))
    pen.box((110, 65, 35), 0.35 * side - 0.19, 0.25, 0.35 * side + 0.19, 0.9)
    pen.box((50, 110, 190), -0.33 * side - 0.2, 0.15, -0.33 * side + 0.2, 0.55)


def tree(pen: Pen) -> None:
    pen.landscape()
    pen.box((110, 65, 35), -0.14, 0, 0.14, 1)
    leaves = pen.colour((0.26, 0.4), 0.8, 0.5)
    for x, y in ((0, -0.52), (-0.42, -0.12), (0.42, -0.12)):
        pen.disc(x, y, 0.5, leaves)
    for x, y in ((0.05, -0.62), (-0.5, -0.1), (0.42, -0.05)):
        pen.disc(x, y, 0.11, (225, 45, 40))


def sailboat(pen: Pen) -> None:
    pen.backdrop(pen.colour((0.5, 0.62), 0.45, 0.95), pen.colour((0.57, 0.63), 0.85, 0.65))
    side = pen.random.choice((-1, 1))
    pen.shape((250, 250, 245), 0.08 * side, -1, 0.08 * side, 0.35, 0.85 * side, 0.35)
    pen.shape(pen.colour((-0.05, 0.15), 0.8, 1), -0.08 * side, -0.75, -0.08 * side, 0.35, -0.7 * side, 0.35)
    pen.box((70, 45, 30), -0.04, -1, 0.04, 0.5)
    pen.shape((130, 70, 35), -0.95, 0.47, 0.95, 0.47, 0.6, 0.88, -0.6, 0.88)


def flower(pen: Pen) -> None:
    pen.landscape()
    pen.box((30, 115, 45), -0.06, -0.2, 0.06, 1.05)
    petals = pen.colour((0.75, 1.02), 0.7, 0.92)
    for i in range(6):
        pen.disc(0.47 * math.cos(i * math.pi / 3), 0.47 * math.sin(i * math.pi / 3) - 0.3, 0.26, petals)
    pen.disc(0, -0.3, 0.26, (255, 215, 40))


def star(pen: Pen) -> None:
    pen.backdrop(pen.colour((0.58, 0.78), 0.75, 0.35))
    turn = pen.random.uniform(-0.25, 0.25)
    points = [(0.43 if i % 2 else 1.05, turn + i * math.pi / 5) for i in range(10)]
    pen.shape(pen.colour((0.09, 0.17), 0.75, 1), *(c for r, a in points for c in (r * math.sin(a), -r * math.cos(a))))


FIGURES = {figure.__name__: figure for figure in (smiley, house, tree, sailboat, flower, star)}


def draw(prompt: str, seed: int, size: int) -> Image.Image:
    pen = Pen(seed)
    FIGURES[prompt](pen)
    return pen.picture.resize((size, size), Image.Resampling.BOX)
