//! Enough of Python's syntax to tell where a cell ends. Python itself finds the mistakes.

const OPENERS: [&str; 8] = ["async", "class", "def", "for", "if", "try", "while", "with"];
const FOLLOWERS: [&str; 4] = ["elif", "else", "except", "finally"];
const QUOTES: [&str; 4] = ["'''", "\"\"\"", "'", "\""];

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Stage {
    /// Nothing but comments and white space.
    #[default]
    Empty,
    /// Inside brackets or a string, or after a backslash or a decorator.
    Unfinished,
    /// In a compound statement, which may or may not go on.
    InBlock,
    Complete,
}

/// The lines of one cell.
#[derive(Debug, Default)]
pub(super) struct Source {
    text: String,
    /// The stage once the current logical line ends.
    statement: Stage,
    depth: usize,
    quote: Option<&'static str>,
    is_joined: bool,
}

fn first_word(line: &str) -> &str {
    line.split(|letter: char| !letter.is_alphanumeric() && letter != '_').next().unwrap_or("")
}

fn starts_statement(line: &str) -> bool {
    line.starts_with(|first: char| !first.is_whitespace() && first != '#')
        && !FOLLOWERS.contains(&first_word(line))
}

impl Source {
    pub(super) fn stage(&self) -> Stage {
        if self.is_mid_line() { Stage::Unfinished } else { self.statement }
    }

    pub(super) fn ends_before(&self, line: &str) -> bool {
        self.stage() == Stage::InBlock && starts_statement(line)
    }

    pub(super) fn push(&mut self, line: &str) {
        let line = if self.text.is_empty() { line.trim_start_matches('\u{feff}') } else { line };
        let is_first = self.statement == Stage::Empty;
        let code = if is_first { line.trim_start() } else { line };
        if !self.is_mid_line() && starts_statement(code) {
            self.statement = match first_word(code) {
                _ if code.starts_with('@') => Stage::Unfinished,
                word if OPENERS.contains(&word) => Stage::InBlock,
                _ => Stage::Complete,
            };
        } else if is_first && FOLLOWERS.contains(&first_word(code)) {
            self.statement = Stage::Complete;
        }
        if self.scan(line) == Some(':') && !self.is_mid_line() {
            self.statement = Stage::InBlock;
        }
        self.text.extend([line, "\n"]);
    }

    pub(super) fn finish(self) -> Option<String> {
        (self.statement != Stage::Empty).then_some(self.text)
    }

    fn is_mid_line(&self) -> bool {
        self.depth > 0 || self.quote.is_some() || self.is_joined
    }

    /// Follows the brackets and strings of `line`, and returns its last character of code.
    fn scan(&mut self, line: &str) -> Option<char> {
        let (mut rest, mut last) = (line, None);
        self.is_joined = false;
        while let Some(letter) = rest.chars().next() {
            let mut length = letter.len_utf8();
            let opening = || QUOTES.into_iter().find(|quote| rest.starts_with(quote));
            match (self.quote, letter) {
                (_, '\\') => match rest[1..].chars().next() {
                    Some(escaped) => length += escaped.len_utf8(),
                    None => self.is_joined = true,
                },
                (Some(quote), _) if rest.starts_with(quote) => {
                    (self.quote, length) = (None, quote.len());
                }
                (None, '#') => break,
                (None, '\'' | '"') => {
                    self.quote = opening();
                    length = self.quote.map_or(1, str::len);
                }
                (None, '(' | '[' | '{') => self.depth += 1,
                (None, ')' | ']' | '}') => self.depth = self.depth.saturating_sub(1),
                _ => {}
            }
            last = Some(letter).filter(|letter| !letter.is_whitespace()).or(last);
            rest = &rest[length..];
        }
        // A short string that its line does not close is a mistake, and no more lines can mend it.
        if self.quote.is_some_and(|quote| quote.len() == 1) && !self.is_joined {
            (self.quote, self.depth, last) = (None, 0, None);
        }
        last
    }
}
