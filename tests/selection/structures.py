"""A small model of each structural kind, under names that give little away."""

import torch
import torch.nn.functional as F
from torch import nn

from tests.selection.helpers import Parts


class Residual(Parts):
    def __init__(self, width=8):
        super().__init__(
            norm=nn.LayerNorm(width), up=nn.Linear(width, width), down=nn.Linear(width, width)
        )

    def forward(self, x, context=0):
        return x + self.down(self.up(self.norm(x) + context))


class Convs(Parts):
    def __init__(self, inputs, outputs):
        super().__init__(
            first=nn.Conv2d(inputs, outputs, 3, padding=1),
            norm=nn.BatchNorm2d(outputs),
            second=nn.Conv2d(outputs, outputs, 3, padding=1),
        )

    def forward(self, x):
        return self.second(self.norm(self.first(x)))


def stack(count):
    return nn.Sequential(*(Residual() for _ in range(count)))


class Trunk(Parts):
    def __init__(self, channels=3):
        super().__init__(
            entry=nn.Conv2d(channels, 8, 3, padding=1),
            stages=nn.ModuleList([Convs(8, 8), Convs(8, 8)]),
        )

    def forward(self, x):
        features = [self.entry(x)]
        for stage in self.stages:
            features.append(stage(F.max_pool2d(features[-1], 2)))
        return features


class Segmenter(Parts):
    """An encoder with a decoder."""

    def __init__(self, channels=3):
        super().__init__(
            out=nn.Conv2d(8, 2, 1),
            way_up=nn.ModuleList([Convs(16, 8), Convs(16, 8)]),
            way_down=Trunk(channels),
        )

    def forward(self, image):
        *skips, x = self.way_down(image)
        for block in self.way_up:
            x = block(torch.cat([F.interpolate(x, scale_factor=2), skips.pop()], 1))
        return self.out(x)


class FlatU(Parts):
    """The same, with no module for the encoder."""

    def __init__(self):
        super().__init__(
            down=nn.ModuleList([Convs(3, 8), Convs(8, 8)]),
            middle=Convs(8, 8),
            up=nn.ModuleList([Convs(8, 8), Convs(8, 8)]),
            out=nn.Conv2d(8, 2, 1),
        )
        self.down = nn.Sequential(*self.down)

    def forward(self, image):
        x = self.middle(F.max_pool2d(self.down(image), 4))
        for block in reversed(self.up):
            x = block(F.interpolate(x, scale_factor=2))
        return self.out(x)


class InSeries(Parts):
    """Two stacks, declared in the wrong order, and two inputs that are no pixels."""

    def __init__(self):
        super().__init__(
            late=stack(3),
            early=nn.ModuleList(stack(2)),
            out=nn.Linear(8, 4),
            a=nn.Linear(16, 8),
            b=nn.Sequential(nn.Linear(6, 8), nn.SiLU(), nn.Linear(8, 8)),
        )

    def forward(self, latents, time):
        x, context = self.a(latents), self.b(time)
        for block in self.early:
            x = block(x, context=context)
        return self.out(self.late(x))


class SideBySide(Parts):
    def __init__(self):
        super().__init__(
            a=nn.Linear(4, 8), left=stack(3), right=stack(2), joint=stack(2), out=nn.Linear(8, 2)
        )

    def forward(self, x):
        x = self.a(x)
        return self.out(self.joint(self.left(x) + self.right(x)))


class Woven(Parts):
    """One loop runs two lists."""

    def __init__(self):
        super().__init__(a=nn.Linear(4, 8), own=stack(2), cross=stack(2), out=nn.Linear(8, 2))

    def forward(self, x):
        x = self.a(x)
        for own, cross in zip(self.own, self.cross, strict=True):
            x = cross(own(x))
        return self.out(x)


class SideOutput(Parts):
    """A second classifier, halfway up, for training only."""

    def __init__(self):
        side = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 2))
        super().__init__(a=nn.Linear(4, 8), side=side, blocks=stack(3), fc=nn.Linear(8, 2))

    def forward(self, x):
        half = self.blocks[:2](self.a(x))
        logits = self.fc(self.blocks[2](half))
        return (logits, self.side(half)) if self.training else logits


class Proposer(Parts):
    def forward(self, features):
        scores = self.head(features)
        return scores.detach().sigmoid(), scores.mean()


class Detector(Parts):
    """The first head's output steers the second, with no gradient."""

    def __init__(self):
        super().__init__(
            backbone=Trunk(),
            proposer=Proposer(head=nn.Sequential(nn.Conv2d(8, 8, 1), nn.Conv2d(8, 1, 1))),
            box_head=nn.Conv2d(8, 4, 1),
        )

    def forward(self, image):
        features = self.backbone(image)[-1]
        where, loss = self.proposer(features)
        return {"proposals": loss, "boxes": self.box_head(features * where)}


class Projected(Parts):
    def forward(self, x):
        return self.blocks(self.entry(x).flatten(1)[:, :8]) @ self.w


class TwoTowers(Parts):
    """Each projection is a loose matrix inside its tower."""

    def __init__(self):
        def tower(entry):
            return Projected(entry=entry, blocks=stack(2), w=nn.Parameter(torch.ones(8, 4)))

        super().__init__(visual=tower(nn.Conv2d(3, 8, 3)), text=tower(nn.Embedding(9, 8)))

    def forward(self, image, tokens):
        return self.visual(image) @ self.text(tokens).T


class Restorer(Parts):
    """Its `head` is where the image comes in."""

    def __init__(self):
        body = nn.Sequential(Convs(8, 8), Convs(8, 8))
        super().__init__(head=nn.Conv2d(3, 8, 3), body=body, tail=nn.Conv2d(8, 3, 3))

    def forward(self, image):
        return self.tail(self.body(self.head(image)))


class LongStem(Parts):
    """Plain layers, then blocks."""

    def __init__(self, blocks=2):
        plain = nn.Sequential(*(nn.Linear(8, 8) for _ in range(6)))
        super().__init__(plain=plain, blocks=stack(blocks), out=nn.Linear(8, 2))

    def forward(self, x):
        return self.out(self.blocks(self.plain(x)))


class Translator(Parts):
    """The decoder has an input of its own."""

    def __init__(self):
        super().__init__(
            source=nn.Embedding(9, 8),
            target=nn.Embedding(9, 8),
            net=nn.Transformer(8, 2, 2, 2, 8, batch_first=True),
            out=nn.Linear(8, 9),
        )

    def forward(self, source, target):
        return self.out(self.net(self.source(source), self.target(target)))


class Hybrid(Parts):
    """Blocks after a tower, which may be a new neck or a pretrained trunk."""

    def __init__(self):
        super().__init__(backbone=Trunk(), blocks=stack(2), out=nn.Linear(8, 2))

    def forward(self, image):
        return self.out(self.blocks(self.backbone(image)[-1].mean((2, 3))))


class Stage(Parts):
    def __init__(self):
        super().__init__(mix=nn.Linear(8, 8), inner=stack(2))

    def forward(self, x):
        return self.inner(self.mix(x))


def stage_among_layers():
    """As in YOLO: one list holds plain layers, stages, and at its end the output."""
    end = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 2))
    return nn.Sequential(nn.Linear(4, 8), Residual(), Stage(), Residual(), Residual(), end)


class Aliased(Parts):
    """It runs its blocks through a second list."""

    def __init__(self):
        super().__init__(a=nn.Linear(4, 8), blocks=stack(2), fc=nn.Linear(8, 2))
        self.again = nn.Sequential(*self.blocks, self.fc)

    def forward(self, x):
        return self.again(self.a(x))


class Through(Parts):
    def forward(self, x):
        for part in self.children():
            x = part(x)
        return x


def trunk_called_classifier():
    return Through(a=nn.Linear(4, 8), classifier=Through(blocks=stack(4), fc=nn.Linear(8, 2)))


class Quantizer(Parts):
    """Only its own loss trains the codebook, since the decoder's gradient goes straight through."""

    def __init__(self):
        super().__init__(a=nn.Linear(4, 8), codes=nn.Embedding(9, 8), out=nn.Linear(8, 4))

    def forward(self, x):
        x = self.a(x)
        code = self.codes(x.argmax(-1))
        return self.out(x + (code - x).detach()), (code - x.detach()).square()
