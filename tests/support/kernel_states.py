"""Sequences of cells that build up state in a kernel, for comparing a copy of the kernel with the original."""

import random
from typing import NamedTuple


class Topic(NamedTuple):
    """`steps` may follow `start` in any order and number. The value of `look` shows all that they changed."""

    start: str
    steps: tuple[str, ...]
    look: str


PYTHON = {
    "containers": Topic(
        "d = {'rows': [], 'set': set()}; rows = d['rows']; pair = (rows, d['set']); keys = d.keys(); "
        "push = rows.append; loop = [d]; d['loop'] = loop; each = iter(rows); __own = [0]",
        ("rows.append(1)", "pair[1].add(len(rows))", "push(2)", "d[len(d)] = rows", "__own[0] += 1"),
        "d, rows, pair, list(keys), loop[0] is d, list(each), __own",
    ),
    "classes": Topic(
        "import collections, dataclasses, enum\n"
        "class Kind(enum.Enum):\n    A = 1\n"
        "@dataclasses.dataclass\nclass Box:\n    items: list\n    kind: Kind = Kind.A\n    made = []\n"
        "class Tally(collections.defaultdict):\n"
        "    def __init__(self, title):\n        super().__init__(list); self.title = title\n"
        "box = Box([]); items = box.items; other = Box(items); tally = Tally('t'); missing = dataclasses.MISSING",
        (
            "items.append(len(items))",
            "Box.made.append(1)",
            "tally[len(tally)].append(box)",
            "other = Box([])",
        ),
        "box, other, box.made, type(box) is Box, box.kind is Kind.A, dict(tally), tally.title, "
        "missing is dataclasses.MISSING, dataclasses.asdict(box)",
    ),
    "closures": Topic(
        "import functools\nscale = 1\n"
        "def counter():\n    n = 0\n    def up():\n        nonlocal n\n        n += scale\n        return up\n"
        "    return up, lambda: n\n"
        "up, count = counter()\n"
        "@functools.lru_cache(maxsize=None)\ndef fib(n):\n    return n if n < 2 else fib(n - 1) + fib(n - 2)\n"
        "def keep(x, seen=[]):\n    seen.append(x)\n    return seen\n"
        "kept = keep(0)",
        ("up()()", "scale += 1", "keep(count())"),
        "count(), kept, fib(30), up() is up",
    ),
    "sets": Topic(
        "regions = {'north', 'south', 'east', 'west', 'mid', 'far'}; both = [regions]; words = set()\n"
        "many = {f'n{n}' for n in range(900)}; fixed = frozenset(many); few = frozenset('abcdefg')\n"
        "def literal(): return [list({'a', 'b', 'c', 'd', 'e', 'f', 'g'}) for _ in [0]]\n"
        "popped = []",
        (
            "words.update(f'w{len(words) + n}' for n in range(7)); regions.add(f'r{len(regions)}')",
            "many -= {f'n{n}' for n in range(len(many) // 2)}; many.add(str(len(many)))",
            "popped.append(regions.pop()); regions |= {f'p{len(popped)}', f'q{len(popped)}'}",
        ),
        "hash('a'), list(both[0]), list(words), hash((*many, *fixed)), list(few), literal(), popped",
    ),
    "NaN": Topic(
        "import math; own = float('nan'); gaps = [math.nan, own]; label = {math.nan: 'math', own: 'own'}",
        ("gaps.append(own)", "gaps.append(-float('nan')); label[gaps[-1]] = len(gaps)"),
        "math.nan in gaps, gaps.count(own), [(label.get(x), math.copysign(1, x)) for x in gaps]",
    ),
    "complex NaN": Topic(
        "root = complex('nan'); roots = [root]", ("roots.append(root)",), "roots.count(root)"
    ),
    "special names": Topic(
        "import builtins; __version__ = [1]; builtins.UNITS = units = []; typed: int = 1",
        ("__version__.append(2)", "UNITS.append('kg')"),
        "__version__, UNITS, units is UNITS, __annotations__, __name__",
    ),
    "settings": Topic(
        "import calendar, csv, logging, socket, sys; csv.field_size_limit(10**7); calendar.setfirstweekday(6)\n"
        "csv.register_dialect('bars', delimiter='|'); logging.getLogger('mine').setLevel(5); sys.argv.append('-v')",
        (
            "csv.field_size_limit(csv.field_size_limit() + 1)",
            "socket.setdefaulttimeout(7); logging.disable(3)",
        ),
        "csv.field_size_limit(), list(csv.reader(['a|b'], 'bars')), calendar.firstweekday(), sys.argv, "
        "socket.getdefaulttimeout(), [logging.getLogger('mine').isEnabledFor(n) for n in (3, 5)]",
    ),
    "random": Topic(
        "import random; from random import choice; random.seed(1); mine = random.Random(2); draws = []",
        (
            "draws.append(random.random())",
            "draws.append(choice(range(99)))",
            "draws.append(mine.gauss(0, 1))",
        ),
        "draws, random.random(), choice(range(99))",
    ),
    "open files": Topic(
        "import os; home = os.environ['PWD0']\n"
        "with open(home + '/lines.txt', 'wb') as closed:\n    closed.write(b'a,b\\r\\n' * 9000 + b'\\xe9')\n"
        "source = open(home + '/lines.txt', newline=''); log = open(home + '/log.txt', 'a+'); read = []\n"
        "wide = open(home + '/wide.txt', 'w', encoding='utf-16', newline='\\r\\n'); raw = open(home + '/raw', 'wb')",
        (
            "read.append(source.readline())",
            "log.write('1'); wide.write('é\\n'); raw.write(b'x')",
            "log.write('2'); log.flush(); wide.flush(); raw.flush()",
            "log.flush(); read.append(os.path.getsize(home + '/log.txt'))",
        ),
        "read, source.read(3), closed.closed, log.mode, [f.close() for f in (log, wide, raw)], "
        "[open(f'{home}/{name}', 'rb').read() for name in ('log.txt', 'wide.txt', 'raw')]",
    ),
    "process": Topic(
        "import decimal, os, sys, warnings; from os import environ; go = getattr(os, 'ch' + 'dir')",
        (
            "os.makedirs('sub', exist_ok=True); go('sub')",
            "environ['UNIT'] = environ.get('UNIT', '') + 'kg'",
            "os.environ.pop('LANG', None); os.umask(0o077)",
            "sys.path.insert(0, '/tmp/lib'); sys.path.append(os.getcwd())",
            "decimal.getcontext().prec -= 1; sys.setrecursionlimit(sys.getrecursionlimit() + 1)",
            "warnings.filterwarnings('error', 'loud')",
        ),
        "os.getcwd(), os.getenv('UNIT'), os.getenv('LANG'), os.umask(0o022), sys.path, decimal.Decimal(1) / 3, "
        "sys.getrecursionlimit(), [each for each in warnings.filters if each[0] == 'error']",
    ),
}

LIBRARIES = {
    "numpy": Topic(
        "import numpy as np; from numpy.random import rand; np.random.seed(1); rng = np.random.default_rng(2)\n"
        "a = np.zeros(12); v = a[2:8:2]; back = a[::-1]; grid = a.reshape(3, 4).T; bits = a.view('i8')\n"
        "parts = np.split(np.asfortranarray(np.ones((4, 4))), 2); whole = parts[0].base\n"
        "things = np.array([[], 'x', None], dtype=object); some = things[1:]\n"
        "windows = np.lib.stride_tricks.sliding_window_view(a, 3)",
        (
            "v += 1",
            "back[0] = rand(); grid[1] *= rng.random()",
            "parts[1] += np.random.rand(); some[1] = a.sum()",
            "np.set_printoptions(precision=2); np.seterr(divide='raise')",
        ),
        "a, v, grid, bits.sum(), whole, things, windows, windows.flags.writeable, np.geterr(), rand()",
    ),
    "pandas": Topic(
        "import pandas as pd\n"
        "df = pd.DataFrame({'n': [1.0, 2, 3], 'm': [4.0, 5, 6], 's': list('aba'), 'l': [[], [], []]})\n"
        "df['t'] = pd.to_datetime(['2020-01-01'] * 3); df['k'] = pd.array([1, None, 3])\n"
        "same = df; column = df['n']; top = df.iloc[:2]; renamed = df.rename(columns=str.upper)\n"
        "indexed = df.set_index('m'); inner = df.at[0, 'l']; groups = df.groupby('s')\n"
        "alone = pd.DataFrame({'x': [1.0, 2]}); values = alone['x'].to_numpy()",
        (
            "df.loc[0, 'n'] += 1; df.loc[1, 'm'] += 1; df.loc[2, 'k'] += 1",
            "column.iloc[1] += 10; renamed.loc[0, 'S'] = 'z'",
            "top.loc[0, 'm'] += 100; inner.append(1)",
            "alone.loc[0, 'x'] += 1",
            "pd.options.display.precision = 2; pd.set_option('display.float_format', lambda x: f'<{x}>')",
        ),
        "same, column, top, renamed, indexed, groups['n'].sum(), values, same is df",
    ),
    "copy on write": Topic(  # only the last cell writes, since a write ends the sharing
        "import pandas as pd\n"
        "kinds = [[1.0, 2], ['a', 'b'], pd.array([1, 2]), pd.to_datetime([1, 2]), pd.Categorical([1, 2])]\n"
        "ways = [lambda t: t['a'], lambda t: t[:2], lambda t: t['a'][:2], lambda t: t['a'].to_frame(), "
        "lambda t: pd.Series(0, t['a'])]\n"
        "twins = [(t := pd.DataFrame({'a': k}), way(t))[::d] for k in kinds for way in ways for d in (1, -1)]\n"
        "def write(first, second):\n"
        "    before = repr(second); first.iloc[(0,) * first.ndim] = first.squeeze().iloc[1]\n"
        "    return int(repr(second) == before)",
        ("twins.reverse()",),
        "[write(*twin) for twin in twins]",
    ),
    "missing values": Topic(
        "import collections, io, numpy as np, pandas as pd; miss = [np.nan, 1]; names = {np.nan: 'missing'}\n"
        "gappy = pd.read_csv(io.StringIO('a,b\\nx,1\\n,2\\n,3')); mixed = pd.Series(['a', np.nan], dtype=object)",
        ("miss += gappy.a.tolist()", "gappy = pd.concat([gappy, gappy.tail(1)])"),
        "miss.count(np.nan), names.get(np.nan), mixed[1] is np.nan, collections.Counter(gappy.a)",
    ),
    "attributes": Topic(
        "import numpy as np, pandas as pd, polars as pl\nclass Tagged(np.ndarray): pass\n"
        "noted = [pd.DataFrame({'a': [1]}), pd.Series([1]), pd.Index([1]), pl.DataFrame({'a': [1]}), "
        "np.ones(1).view(Tagged).copy()]\nfor one in noted: one.note = 0",
        ("for one in noted: one.note += 1",),
        "[(one.note, one.shape) for one in noted]",
    ),
    "buffers": Topic(
        "import array, numpy as np; octets = bytearray(8); on_octets = np.frombuffer(octets, 'u1', offset=2)[::2]\n"
        "doubles = array.array('d', [1, 2]); on_doubles = np.asarray(doubles)",
        ("octets[2] += 1; doubles[0] += 1", "on_octets += 1; on_doubles *= 2"),
        "octets, on_octets, doubles, on_doubles",
    ),
    "callbacks": Topic(
        "import matplotlib.pyplot as plt; heat, axes = plt.subplots(figsize=(2, 2)); zooms = []\n"
        "image = axes.imshow([[0, 1]]); bar = heat.colorbar(image)\n"
        "axes.callbacks.connect('xlim_changed', lambda axes: zooms.append(axes.get_xlim()))",
        ("image.set_clim(0, bar.vmax + 1)", "axes.set_xlim(0, len(zooms) + 1)"),
        "image.set_clim(-1, bar.vmax + 1), bar.vmin, bar.vmax, axes.set_xlim(0, 99), zooms",
    ),
    "library settings": Topic(
        "import shutil, matplotlib as mpl, PIL.Image, polars as pl; from matplotlib import font_manager\n"
        "mpl.colormaps.register(mpl.colors.ListedColormap(['red', 'blue'], name='mine'))\n"
        "shutil.copy(font_manager.findfont('DejaVu Sans'), 'own.ttf'); font_manager.fontManager.addfont('own.ttf')\n"
        "PIL.Image.MAX_IMAGE_PIXELS = None; pl.Config.set_tbl_cols(2)",
        ("pl.Config.set_float_precision(1)", "pl.Config.set_tbl_rows(2)"),
        "mpl.colormaps['mine'](0), font_manager.fontManager.ttflist[-1].fname[-7:], PIL.Image.MAX_IMAGE_PIXELS, "
        "pl.DataFrame({name: [0.25] * 5 for name in 'abcd'})",
    ),
    "openpyxl": Topic(
        "import io, openpyxl, zipfile; from openpyxl.styles import Font; from openpyxl.worksheet.table import Table\n"
        "wb = openpyxl.Workbook(); ws = wb.active; ws.append(['a', 'b']); ws.append([1, 2]); cell = ws['A2']\n"
        "cell.font = Font(bold=True); ws.add_table(Table(displayName='T', ref='A1:B2'))",
        (
            "ws.append([ws.max_row, '=A2']); cell.value += 1",
            "ws.cell(ws.max_row, 2).font = Font(size=8 + ws.max_row); cell.number_format = '0.000'",
            "ws.column_dimensions['ABCDEFGH'[ws.max_row % 8]].width = 20; ws.row_dimensions[ws.max_row].height = 9",
            "wb.create_sheet()['A1'] = cell.value",
        ),
        "wb.save(book := io.BytesIO()), [(each.filename, each.CRC) for each in zipfile.ZipFile(book).infolist() "
        "if 'core' not in each.filename]",
    ),
    "matplotlib": Topic(
        "import io, zlib, matplotlib.pyplot as plt; from matplotlib import rcParams\n"
        "fig, ax = plt.subplots(figsize=(2, 2)); [line] = ax.plot([2, 1], label='first')",
        (
            "ax.plot([1, len(ax.lines)]); None",
            "line.set_linewidth(len(ax.lines)); ax.legend(); None",
            "rcParams['font.size'] += 2; ax.set_title('Title'); ax.yaxis.set_major_formatter(lambda y, _: f'{y}!')",
        ),
        "fig.savefig(picture := io.BytesIO(), format='raw'), zlib.crc32(picture.getvalue()), plt.get_fignums()",
    ),
    "colours": Topic(
        "from matplotlib import colors; codes = lambda: colors.get_named_colors_mapping()",
        ("codes()['b'] = (0.1, 0.2, codes()['b'][2] / 2)",),  # as seaborn's set_theme() does
        "colors.to_hex('b')",
    ),
    "polars": Topic(
        "import io, polars as pl\n"
        "table = pl.read_csv(io.StringIO('n,s\\n' + '1,a\\n2,b\\n' * 200_000)); numbers = table['n']",
        (
            "table = pl.concat([table, table.head(2)])",
            "table = table.with_columns(pl.col('s').cast(pl.Categorical))",
        ),
        "table.shape, table.schema, table.tail(3).rows(), numbers.name, numbers.sum()",
    ),
}


def cells_about(topics, seed, turns=5):
    """A cell for each turn. Every topic starts in one of the first two, and the last one looks at them all."""
    dice = random.Random(seed)
    cells = [[] for _ in range(turns)]
    cells[0].append("import os; os.environ['PWD0'] = os.getcwd()")
    for topic in dice.sample(list(topics.values()), len(topics)):
        start = dice.randrange(2)
        cells[start].append(topic.start)
        for cell in cells[start:]:
            cell += dice.choices(topic.steps, k=2)
    looks = [f"print({name!r}, ({topic.look}))" for name, topic in topics.items()]
    return ["\n".join([*cell, "None"]) for cell in [*cells, looks]]


def cells_that_link_objects(seed, turns=6):
    """Cells that build a random graph of lists, dicts and objects, and change it through random names."""
    dice = random.Random(seed)
    start = (
        "import types\n"
        "def parts(x): return list(x if isinstance(x, list) else getattr(x, '__dict__', x).values())\n"
        "def put(x, part):\n"
        "    name = f'k{len(parts(x))}'\n"
        "    x.append(part) if isinstance(x, list) else getattr(x, '__dict__', x).update({name: part})\n"
        "def shape(x, seen):\n"
        "    if id(x) in seen: return seen[id(x)]\n"
        "    seen[id(x)] = len(seen)\n"
        "    return type(x).__name__, [shape(each, seen) for each in parts(x)]\n"
        "a, b, c, d, e = [], {}, [], {}, []"
    )
    statements = (
        "{0} = {new}",
        "put({0}, {new})",
        "put({0}, {1})",
        "{0} = (parts({1}) or [{1}])[-1]",
        "{0} = [{1}, {0}]",
    )

    def statement():
        new = dice.choice(("[]", "{}", "types.SimpleNamespace()"))
        return dice.choice(statements).format(*dice.sample("abcde", 2), new=new)

    cells = ["\n".join(statement() for _ in range(8)) for _ in range(turns)]
    return [start, *cells, "shape([a, b, c, d, e], {})"]
