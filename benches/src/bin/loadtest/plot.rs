//! A bar for each subject's rate, as SVG.

use std::fmt::{self, Write};

use crate::drive::Measured;

const LABEL_WIDTH: f64 = 270.0;
const BAR_WIDTH: f64 = 330.0;
const ROW_HEIGHT: usize = 28;

fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;")
}

pub(crate) fn rates(code: &str, results: &[Measured]) -> Result<String, fmt::Error> {
    let fastest = results.iter().map(|it| it.rate).fold(f64::MIN_POSITIVE, f64::max);
    let height = ROW_HEIGHT * (results.len() + 2);
    let mut svg = String::new();
    let canvas =
        format!(r#"width="860" height="{height}" font-family="sans-serif" font-size="13""#);
    writeln!(svg, r#"<svg xmlns="http://www.w3.org/2000/svg" {canvas}>"#)?;
    writeln!(svg, r#"<rect width="100%" height="100%" fill="white"/>"#)?;
    writeln!(
        svg,
        r#"<text x="10" y="22" font-weight="bold">Runs a second: {}</text>"#,
        escape(code)
    )?;
    for (row, result) in results.iter().enumerate() {
        let Measured { name, rate, p50_ms, p99_ms, .. } = result;
        let (top, width) = (ROW_HEIGHT * row + 40, BAR_WIDTH * rate / fastest);
        let (baseline, after) = (top + 14, LABEL_WIDTH + width + 8.0);
        let (colour, load) = match (result.daemon_peak_bytes, result.planned_rate) {
            (None, _) => ("#8a94a0", ""),
            (_, None) => ("#d9541e", ""),
            (_, Some(_)) => ("#f0b090", " (fixed rate)"),
        };
        let bar = format!(r#"width="{width:.1}" height="20" fill="{colour}""#);
        let figures = format!("{rate:.0}/s, p50 {p50_ms:.1} ms, p99 {p99_ms:.1} ms");
        writeln!(svg, r#"<text x="10" y="{baseline}">{}{load}</text>"#, escape(name))?;
        writeln!(svg, r#"<rect x="{LABEL_WIDTH}" y="{top}" {bar}/>"#)?;
        writeln!(svg, r#"<text x="{after:.1}" y="{baseline}">{figures}</text>"#)?;
    }
    Ok(svg + "</svg>\n")
}
