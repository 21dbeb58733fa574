import math

import pytest
import torch
from torch.nn.functional import cross_entropy

from hydra_optim.training.tasks import retrieval
from hydra_optim.training.tasks.retrieval import contrastive_loss, score_retrieval


def test_distinct_pairs_give_clips_loss():
    images, texts = torch.randn(2, 5, 3, generator=torch.Generator().manual_seed(0))
    ids, logits = torch.arange(5), images @ texts.T
    expected = (cross_entropy(logits, ids) + cross_entropy(logits.T, ids)) / 2
    torch.testing.assert_close(contrastive_loss(images, texts, ids, ids), expected)


def test_a_repeated_caption_is_no_negative():
    zeros = torch.zeros(3, 1)
    loss = contrastive_loss(zeros, zeros, torch.tensor([0, 1, 2]), torch.tensor([7, 7, 8]))
    assert loss.item() == pytest.approx((2 * math.log(3 / 2) + math.log(3)) / 3)


def test_recall_equals_a_plain_search(monkeypatch):
    monkeypatch.setattr(retrieval, "CHUNK", 4)
    random = torch.Generator().manual_seed(0)
    images, texts = torch.randn(2, 15, 3, generator=random)
    image_ids, text_ids = torch.randint(15, (2, 25), generator=random)
    pairs = set(zip(image_ids.tolist(), text_ids.tolist(), strict=True))

    def recall(queries, keys, pairs, k):
        def found(query):
            ranked = sorted({key for _, key in pairs}, key=lambda key: -queries[query] @ keys[key])
            return any((query, key) in pairs for key in ranked[:k])

        asked = {query for query, _ in pairs}
        return pytest.approx(sum(map(found, asked)) / len(asked))

    scores = score_retrieval(images[image_ids], texts[text_ids], image_ids, text_ids)
    reverse = {(text, image) for image, text in pairs}
    assert scores["val_accuracy"] == recall(images, texts, pairs, 1)
    assert scores["val_recall_at_5"] == recall(images, texts, pairs, 5)
    assert scores["val_text_to_image_at_1"] == recall(texts, images, reverse, 1)
    assert scores["val_text_to_image_at_5"] == recall(texts, images, reverse, 5)


@pytest.mark.parametrize("value", [1.0, math.nan])
def test_a_collapsed_model_scores_nothing(value):
    vectors, ids = torch.full((8, 2), value), torch.arange(8)
    assert score_retrieval(vectors, vectors, ids, ids)["val_recall_at_5"] == 0
