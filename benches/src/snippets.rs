//! The programs that are timed, each with the output that it must print.

use std::fmt::Write;

use anyhow::{Result, ensure};

#[derive(Debug, Clone)]
pub struct Snippet {
    pub name: String,
    pub code: String,
    pub stdout: String,
    /// Whether it needs the packages of the `data` profile.
    pub needs_data: bool,
}

impl Snippet {
    pub fn new(name: &str, code: &str, stdout: &str) -> Self {
        let needs_data = code.contains("pandas") || code.contains("matplotlib");
        Self { name: name.into(), code: code.into(), stdout: stdout.into(), needs_data }
    }

    pub fn profile(&self) -> &'static str {
        if self.needs_data { "data" } else { "default" }
    }

    pub fn check(&self, stdout: &[u8]) -> Result<()> {
        let start = String::from_utf8_lossy(&stdout[..stdout.len().min(200)]);
        ensure!(stdout == self.stdout.as_bytes(), "wrong output: {} printed {start:?}", self.name);
        Ok(())
    }
}

pub fn print() -> Snippet {
    Snippet::new("print", "print(1+1)", "2\n")
}

pub fn pandas() -> Snippet {
    let code = "import pandas as pd; print(pd.DataFrame({'a': [1, 2, 3]}).a.sum())";
    Snippet::new("pandas", code, "6\n")
}

pub fn chart() -> Snippet {
    let code = "import io, matplotlib.pyplot as plt\nplt.plot([2, 7, 4])\npng = io.BytesIO()\n\
        plt.savefig(png); plt.close(); print(png.getvalue()[1:4].decode())";
    Snippet::new("chart", code, "PNG\n")
}

/// Pure Python, for `millions` of rounds.
pub fn computation(millions: u64) -> Snippet {
    let code = format!(
        "def spin(n):\n    total = 0\n    for i in range(n):\n        total += i & 3\n    \
        return total\nprint(spin({millions}_000_000))"
    );
    Snippet::new("computation", &code, &format!("{}\n", millions * 1_500_000))
}

pub fn million_lines() -> Snippet {
    let stdout = (0..1_000_000).fold(String::new(), |mut all, number| {
        let _ = writeln!(all, "{number}");
        all
    });
    Snippet::new("million lines", "for i in range(1_000_000): print(i)", &stdout)
}

/// Makes `frame`, of 100 MB.
pub const LARGE_FRAME: &str =
    "import numpy, pandas; frame = pandas.DataFrame({'a': numpy.ones(12_500_000)})";

/// Leaves 60,000 files in the working directory.
pub const MANY_FILES: &str = "for n in range(60_000): open(str(n), 'w').close()";

/// Everyday programs, which show whether the figures for the others are typical.
pub fn others() -> Vec<Snippet> {
    let json = "import json, re\nprint(json.dumps(re.findall(r'\\d+', 'a1b22')))";
    let sorting = "from typing import List\ndef top(v: List[int]): return sorted(v)[-1]\n\
        assert top(list(range(1000))) == 999\nprint('ok')";
    let fractions = "from fractions import Fraction\nprint(Fraction(1, 3) + Fraction(1, 6))";
    let groups = "import pandas as pd\nrows = pd.DataFrame({'k': list('abab'), 'v': range(4)})\n\
        print(rows.groupby('k').v.sum().to_dict())";
    vec![
        Snippet::new("json and re", json, "[\"1\", \"22\"]\n"),
        Snippet::new("a unit test", sorting, "ok\n"),
        Snippet::new("a module not preloaded", fractions, "1/2\n"),
        Snippet::new("pandas groupby", groups, "{'a': 2, 'b': 4}\n"),
    ]
}
