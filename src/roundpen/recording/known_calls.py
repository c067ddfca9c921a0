"""What the usual functions and methods do, by their names.

A name that is missing here costs little. A call whose value is not used counts as a change, so a script keeps its
step, and a replay follows it. A call whose value is used counts as none, unless it is among the `MUTATORS`.
"""

import re


def any_of(names: str) -> re.Pattern[str]:
    return re.compile("|".join(names.split()))


#: Calls that change nothing, and return a new value.
PURE = any_of(r"""
    read_\w+ loads? load_workbook loadtxt genfromtxt parse to_\w+ tolist dumps is_?[a-z_]+ not(na|null) \w*copy
    head tail info describe value_counts n?unique nlargest nsmallest sample count size memory_usage duplicated
    sum mean median mode min max idxm(in|ax) std var corr(coef)? cov quantile percentile skew cum\w+ diff pct_change
    abs round any all groupby agg(regate)? transform apply map pivot(_table)? crosstab melt (un)?stack merge join concat
    resample rolling sort_(values|index) (re)?set_index reindex rename drop drop_duplicates dropna fillna astype
    assign replace query where clip select(_dtypes)? with_columns between q?cut shift rank explode get_dummies
    glimpse most_common summary predict(_proba)? \w*score format [lr]?strip split(lines)? lower upper title
    contains (starts|ends)with str[fp]time str repr int float bool len range type dir help exists listdir getcwd
    getsize stat time perf_counter fetch\w+ keys
""")
#: Calls that change nothing, and return a part of their object or of an argument.
VIEWS = any_of("get items values list tuple dict set sorted reversed getattr iterrows itertuples")
#: Methods that change their object even where their value is used.
MUTATORS = any_of(r"""
    append\w* extend\w* insert add\w* update\w* set\w* pop\w* remove\w* discard clear sort reverse shuffle seed put
    create_\w+ register commit close step send cell delattr __\w+__ heap\w+
""")
#: Methods that make their arguments a part of their object.
CONTAINERS = any_of(r"append\w* extend\w* insert add\w* update setdefault put setattr")
FITS = any_of(r"(partial_)?fit\w* train")
QUERIES = any_of(r"execute\w* sql query read_sql\w*")
READING_QUERY = re.compile(
    r"\s*(select|describe|show|explain|summarize|pragma table_)(?!.*;\s*\w)", re.I | re.S
)
#: Calls whose strings may name variables.
EVALUATES = any_of(r"execute\w* sql query eval exec ols logit glm run_line_magic")
SEES_ALL_VARIABLES = any_of("exec eval globals locals vars")
#: Calls whose result changes as it is read.
STREAMS = any_of(
    r"iter map filter zip enumerate reader DictReader cycle \w+IO default_rng RandomState Random"
)
RANDOM = any_of("sample shuffle train_test_split rvs")

PRINTS = any_of("print pprint display info glimpse")

PLOTTING_LIBRARIES = ("matplotlib", "seaborn", "pylab")
PLOTS = any_of(r"\w*plot\w* hist scatter_matrix draw\w* dendrogram")
PLOT_SETTINGS = re.compile(
    r".*\.(rcParams.*|rc|use|switch_backend|set|set_(theme|style|context|palette)|addfont)"
)

#: Calls that replace the file which their first argument names.
REPLACES = any_of("(to|write)_(csv|excel|parquet|json|html|markdown|pickle|feather) savefig save open")
WRITES = any_of(r"""
    to_(csv|excel|parquet|json|html|markdown|latex|string|pickle|feather|sql|hdf|stata|xml|file|netcdf)
    save\w* write\w* \w+Writer dump export\w* sink_\w+ imwrite imsave tofile
""")
READS = any_of(r"read\w* load\w* scan_\w+ open connect genfromtxt \w+File")
LISTS_FILES = any_of("[ir]?glob listdir scandir walk iterdir")
CHANGES_FILES = re.compile(
    r"(shutil|subprocess)\.\w+|os\.(remove|re(name|place)|system|popen|makedirs|symlink|chmod|chdir)"
    r"|.*\b(mkdir|rmdir|unlink|touch|extractall|urlretrieve)"
)
