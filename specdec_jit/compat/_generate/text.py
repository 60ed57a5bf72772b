"""A batch of texts that grow at different speeds."""

import torch


class Text:
    """Row b of `ids` is in use up to `ends[b]`. Its last token is the root of the next tree."""

    def __init__(self, prompt: torch.Tensor, mask: torch.Tensor, width: int, pad: int) -> None:
        room = (0, width - prompt.shape[1])
        self.pad = pad
        self.ids = torch.nn.functional.pad(prompt, room)  # `pad` need not be a token
        self.real = torch.nn.functional.pad(mask.bool(), room, value=True)
        self.positions = (self.real.cumsum(1) - 1).clamp(min=0)
        self.ends = prompt.new_full(prompt.shape[:1], prompt.shape[1], dtype=torch.int64)
        self._padding = (~self.real).sum(1)

    def lengths(self) -> torch.Tensor:
        """Without the prompt's padding, which depends on the other texts."""
        return self.ends - self._padding

    def roots(self) -> torch.Tensor:
        return self.ids.gather(1, self.ends[:, None] - 1)

    def columns(self, start: torch.Tensor, count: int) -> torch.Tensor:
        return start[:, None] + torch.arange(count, device=start.device)

    def append(self, tokens: torch.Tensor) -> None:
        """Add each row of `tokens`, which is padded with -1."""
        rows, places = (tokens >= 0).nonzero(as_tuple=True)
        self.ids[rows, self.ends[rows] + places] = tokens[rows, places].to(self.ids.dtype)
        self.ends = self.ends + (tokens >= 0).sum(1)

    def between(self, first: int, end: int) -> torch.Tensor:
        """Some columns, padded where a text has ended."""
        inside = torch.arange(first, end, device=self.ids.device) < self.ends[:, None]
        return self.ids[:, first:end].where(inside, self.pad)

    def even_out(self) -> torch.Tensor:
        """Pad all texts to the longest, and return them."""
        end = int(self.ends.max())
        self.ids[:, :end] = self.between(0, end)
        self.ends = torch.full_like(self.ends, end)
        return self.ids[:, :end].clone()
