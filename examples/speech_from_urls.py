"""Feed a speech model from URLs, and resume without fetching the batches that were done.

    python examples/speech_from_urls.py clips.jsonl --resume-at 100

Each line of the manifest is `{"audio": URL or path, "text": ..., "seconds": ...}`. No clip is written to disk.
Needs `pip install soundfile soxr torch accelerate`.
"""

import argparse

import torch
from accelerate import skip_first_batches
from torch.utils.data import DataLoader

import parmap as datasets

RATE = 16_000


def prepare(manifest, longest):
    """None of these steps reads the audio column, so none fetches a clip."""
    clips = datasets.load_dataset("json", data_files=manifest, split="train")
    clips = clips.cast_column("audio", datasets.Audio(sampling_rate=RATE))
    clips = clips.filter(lambda clip: clip["seconds"] <= longest)
    clips = clips.map(lambda clip: {"labels": list(clip["text"].lower().encode())})
    return clips.shuffle(seed=0).with_transform(to_spectrograms)


def to_spectrograms(batch):
    """Runs when a batch is read. By then its clips have been fetched, all at once."""
    window = torch.hann_window(400)
    waves = [torch.from_numpy(audio["array"]) for audio in batch["audio"]]
    spectra = [torch.stft(wave, 400, 160, window=window, return_complex=True).abs().log1p().T for wave in waves]
    return {"spectrogram": spectra, "labels": [torch.tensor(labels) for labels in batch["labels"]]}


def pad(rows):
    def padded(name, value):
        return torch.nn.utils.rnn.pad_sequence([row[name] for row in rows], batch_first=True, padding_value=value)

    return {"spectrogram": padded("spectrogram", 0), "labels": padded("labels", -100)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("manifest")
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--longest", type=float, default=30, help="leave out clips of more seconds than this")
    parser.add_argument("--resume-at", type=int, default=0, help="the number of steps that are done")
    args = parser.parse_args()

    loader = DataLoader(prepare(args.manifest, args.longest), batch_size=args.batch_size, collate_fn=pad)
    for step, batch in enumerate(skip_first_batches(loader, args.resume_at), args.resume_at):
        # A training step goes here.
        print(f"step {step}: spectrograms {list(batch['spectrogram'].shape)}, labels {list(batch['labels'].shape)}")


if __name__ == "__main__":
    main()
