"""Helpers for the tests of distillation."""

import torch.nn.functional as F

from pretrainer.nn.config import IGNORE


def plain_loss(student, teacher, labels, temperature, label_weight):
    """Return the summed loss, cross-entropy and KL divergence of (rows, classes) logits."""
    scored = labels != IGNORE
    student, teacher, labels = student[scored], teacher[scored], labels[scored]
    padding = student.shape[1] - teacher.shape[1]
    target = F.pad((teacher / temperature).softmax(1), (0, padding))
    kl = F.kl_div((student / temperature).log_softmax(1), target, reduction="sum")
    cross_entropy = F.cross_entropy(student, labels, reduction="sum")
    loss = label_weight * cross_entropy + (1 - label_weight) * temperature**2 * kl
    return loss, cross_entropy, kl
