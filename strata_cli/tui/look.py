"""The width and the colours that messages are drawn with."""

from dataclasses import dataclass, field

from rich.console import Console, RenderableType
from rich.segment import Segment
from rich.style import Style
from textual.app import App
from textual.color import Color

Line = list[Segment]


@dataclass(frozen=True)
class Look:
    width: int
    dark: bool
    accent: Style
    muted: Style
    warning: Style
    error: Style
    panel: Style
    console: Console = field(compare=False)

    @classmethod
    def of(cls, app: App[object], width: int) -> "Look":
        def colour(name: str) -> Color:
            return Color.parse(app.theme_variables[name])

        def ink(over_background: Color) -> Style:
            return Style(color=(colour("background") + over_background).rich_color)

        return cls(
            width=max(width, 12),
            dark=app.current_theme.dark,
            accent=ink(colour("text-primary")),
            muted=ink(colour("foreground").with_alpha(0.65)),
            warning=ink(colour("text-warning")),
            error=ink(colour("text-error")),
            panel=Style(bgcolor=colour("panel").rich_color),
            console=app.console,
        )

    def render(self, renderable: RenderableType, style: Style | None = None, *, pad: bool = False) -> list[Line]:
        options = self.console.options.update(width=self.width, height=None, markup=False, highlight=False)
        return self.console.render_lines(renderable, options, style=style, pad=pad)
