"""Recurrent layers, the CTC loss and short-time transforms. Recurrent weights are in torch's layout."""

from __future__ import annotations

import itertools

import numpy as np

from probes.reference.layers import sigmoid


def rnn(x: np.ndarray, w: np.ndarray, r: np.ndarray, h: np.ndarray) -> np.ndarray:
    states = [h[0]]
    for step in x:
        states.append(np.tanh(step @ w.T + states[-1] @ r.T))
    return np.stack(states[1:])


def gru(x: np.ndarray, w: np.ndarray, r: np.ndarray, h: np.ndarray) -> np.ndarray:
    states = [h[0]]
    for step in x:
        new, old = np.split(step @ w.T, 3, -1), np.split(states[-1] @ r.T, 3, -1)
        reset, update = sigmoid(new[0] + old[0]), sigmoid(new[1] + old[1])
        states.append((1 - update) * np.tanh(new[2] + reset * old[2]) + update * states[-1])
    return np.stack(states[1:])


def lstm(x: np.ndarray, w: np.ndarray, r: np.ndarray, h: np.ndarray) -> np.ndarray:
    """``h`` starts both the hidden state and the cell state."""
    states, cell = [h[0]], h[0]
    for step in x:
        keep, forget, candidate, emit = np.split(step @ w.T + states[-1] @ r.T, 4, -1)
        cell = sigmoid(forget) * cell + sigmoid(keep) * np.tanh(candidate)
        states.append(sigmoid(emit) * np.tanh(cell))
    return np.stack(states[1:])


def ctc_loss(log_probs: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Of one sequence [steps, classes], by summing over every alignment. Class 0 is the blank."""
    steps, classes = log_probs.shape
    total = 0.0
    for path in itertools.product(range(classes), repeat=steps):
        if [label for label, _ in itertools.groupby(path) if label] == target.tolist():
            total += np.exp(log_probs[range(steps), path].sum())
    return np.asarray(-np.log(total))


def as_pairs(z: np.ndarray) -> np.ndarray:
    return np.stack([z.real, z.imag], axis=-1)


def as_complex(pairs: np.ndarray) -> np.ndarray:
    return pairs[..., 0] + 1j * pairs[..., 1]


def stft(x: np.ndarray, window: np.ndarray, hop: int) -> np.ndarray:
    """[batch, frames, frequencies, 2]."""
    frames = np.lib.stride_tricks.sliding_window_view(x, len(window), axis=-1)[:, ::hop]
    return as_pairs(np.fft.rfft(frames * window))


def istft(pairs: np.ndarray, window: np.ndarray, hop: int) -> np.ndarray:
    """Of one signal [frequencies, frames, 2]."""
    frames = np.fft.irfft(as_complex(pairs).T) * window
    signal, envelope = np.zeros((2, len(window) + hop * (len(frames) - 1)))
    for position, frame in enumerate(frames):
        span = slice(position * hop, position * hop + len(window))
        signal[span] += frame
        envelope[span] += window**2
    return signal / envelope
