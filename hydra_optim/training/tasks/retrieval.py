"""Scoring how well images find their captions, and captions their images."""

import torch
from torch import Tensor

CHUNK = 256
"""Queries scored at once, so that memory grows with the number of examples, not its square."""


def contrastive_loss(images: Tensor, texts: Tensor, image_ids: Tensor, text_ids: Tensor) -> Tensor:
    """CLIP's loss over a batch, except that rows with the same image or text are no negatives."""
    logits = (images @ texts.T).float()
    right = (image_ids[:, None] == image_ids) | (text_ids[:, None] == text_ids)
    return (_surprise(logits, right).mean() + _surprise(logits.T, right).mean()) / 2


def score_retrieval(
    images: Tensor, texts: Tensor, image_ids: Tensor, text_ids: Tensor
) -> dict[str, float]:
    """Each distinct image searches all distinct texts, and the reverse. A row is a true pair."""
    images, image_of_row = _distinct(images, image_ids)
    texts, text_of_row = _distinct(texts, text_ids)
    image_loss, image_at_1, image_at_5 = _search(images, texts, image_of_row, text_of_row)
    text_loss, text_at_1, text_at_5 = _search(texts, images, text_of_row, image_of_row)
    return {
        "val_loss": (image_loss + text_loss) / 2,
        "val_accuracy": image_at_1,
        "val_recall_at_5": image_at_5,
        "val_text_to_image_at_1": text_at_1,
        "val_text_to_image_at_5": text_at_5,
    }


def _surprise(logits: Tensor, right: Tensor) -> Tensor:
    """For each row, minus the log of the probability that it gives its right answers."""
    return logits.logsumexp(1) - logits.masked_fill(~right, -torch.inf).logsumexp(1)


def _distinct(vectors: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
    """The first vector of each id, and each row's place among those."""
    unique, places = ids.unique(return_inverse=True)
    rows = torch.arange(len(ids))
    first = torch.full_like(unique, len(ids)).scatter_reduce(0, places, rows, "amin")
    return vectors[first], places


def _search(queries: Tensor, keys: Tensor, query_of_row: Tensor, key_of_row: Tensor) -> list[float]:
    """The mean loss, recall at 1 and recall at 5."""
    scores = []
    for start in range(0, len(queries), CHUNK):
        logits = queries[start : start + CHUNK] @ keys.T
        rows = (query_of_row >= start) & (query_of_row < start + CHUNK)
        right = torch.zeros_like(logits, dtype=torch.bool)
        right[query_of_row[rows] - start, key_of_row[rows]] = True
        best = logits.masked_fill(~right, -torch.inf).amax(1, keepdim=True)
        # Ties and NaN count against the model, or a collapsed one would score perfectly.
        ahead = (~(logits < best) & ~right).sum(1)
        scores.append(torch.stack([_surprise(logits.float(), right), ahead < 1, ahead < 5], dim=1))
    return torch.cat(scores).double().mean(0).tolist()
