//! The `%pip install` and `!pip install` lines at the top of a cell, which go to the installer.

/// Options that change nothing here.
const IGNORED: [&str; 6] = ["-q", "-qq", "--quiet", "-U", "--upgrade", "--user"];

/// The packages that a cell's first lines ask for, and the cell with those lines blank. Further
/// down such a line could be inside a string, so the runner says there what to do instead.
pub(super) fn split_installs(code: &str) -> Option<(Vec<String>, String)> {
    let (mut packages, mut blanked, mut rest) = (Vec::new(), String::new(), code);
    for line in code.split_inclusive('\n') {
        if let Some(arguments) = install_arguments(line) {
            packages.extend(arguments.into_iter().filter(|word| !IGNORED.contains(&word.as_str())));
            blanked.push('\n');
        } else if line.trim().is_empty() || line.trim_start().starts_with('#') {
            blanked.push_str(line);
        } else {
            break;
        }
        rest = &rest[line.len()..];
    }
    (!packages.is_empty()).then(|| (packages, blanked + rest))
}

fn install_arguments(line: &str) -> Option<Vec<String>> {
    let words = shlex::split(line.trim().strip_prefix(['%', '!'])?)?;
    let words: Vec<&str> = words.iter().map(String::as_str).collect();
    let (["pip" | "pip3", "install", arguments @ ..]
    | ["uv", "pip", "install", arguments @ ..]
    | [_, "-m", "pip", "install", arguments @ ..]) = &words[..]
    else {
        return None;
    };
    Some(arguments.iter().map(|&word| word.to_owned()).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn leading_installs_are_taken_out_and_line_numbers_stay() {
        let cell =
            "# set-up\r\n%pip install -q 'a>=1' b # why\r\n!python -m pip install c\nimport a\n";
        let (packages, rest) = split_installs(cell).unwrap();
        assert_eq!(packages, ["a>=1", "b", "c"]);
        assert_eq!(rest, "# set-up\r\n\n\nimport a\n");
    }

    #[test]
    fn text_in_a_string_installs_nothing() {
        assert_eq!(split_installs("notes = '''\n!pip install a\n'''"), None);
    }
}
