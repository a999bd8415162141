//! Scales figures to fit in a reply.

use std::io::Cursor;

use image::codecs::jpeg::JpegEncoder;
use image::{DynamicImage, ImageFormat, ImageReader, Limits, Rgb, RgbImage};
use tokio::sync::Semaphore;

/// The bytes of all of a reply's figures. In base64, and with its text, that is under 1 MB.
const BUDGET: usize = 540_000;
pub(super) const MAX_FIGURES: usize = 10;
/// Models scale anything larger down themselves, or refuse it.
const MAX_SIDE: u32 = 1568;
const MIN_SIDE: u32 = 64;
/// The bytes come from a sandbox, and a small file can claim a huge picture.
const MAX_DECODED_BYTES: u64 = 128 << 20;
const JPEG_QUALITY: u8 = 85;

/// Each decoding may take [`MAX_DECODED_BYTES`] and a core.
static DECODERS: Semaphore = Semaphore::const_new(2);

pub(super) struct Figure {
    pub(super) format: ImageFormat,
    pub(super) data: Vec<u8>,
    pub(super) width: u32,
    pub(super) height: u32,
}

/// The first [`MAX_FIGURES`] images, each as a figure if it is a PNG or JPEG that can be read.
pub(super) async fn fit(mut images: Vec<Vec<u8>>) -> Vec<Option<Figure>> {
    images.truncate(MAX_FIGURES);
    if images.is_empty() {
        return Vec::new();
    }
    let turn = DECODERS.acquire().await;
    let fit_all = move || {
        // The work goes on though the request be cancelled.
        let _turn = turn;
        let (mut left, mut count) = (BUDGET, images.len());
        let fit_next = |data| {
            let figure = fit_one(data, left / count);
            left -= figure.as_ref().map_or(0, |figure| figure.data.len());
            count -= 1;
            figure
        };
        images.into_iter().map(fit_next).collect()
    };
    tokio::task::spawn_blocking(fit_all).await.unwrap_or_default()
}

fn fit_one(data: Vec<u8>, budget: usize) -> Option<Figure> {
    let format = image::guess_format(&data).ok()?;
    let reader = || ImageReader::with_format(Cursor::new(&data), format);
    let (width, height) = reader().into_dimensions().ok()?;
    let mut side = width.max(height);
    if data.len() <= budget && side <= MAX_SIDE {
        return Some(Figure { format, data, width, height });
    }
    let (mut reader, mut limits) = (reader(), Limits::default());
    limits.max_alloc = Some(MAX_DECODED_BYTES);
    reader.limits(limits);
    let mut picture = reader.decode().ok()?;
    side = side.min(MAX_SIDE);
    while side >= MIN_SIDE {
        picture = picture.thumbnail(side, side);
        // Lines and lettering keep best in PNG, and photographs fit only in JPEG.
        let encodings = [ImageFormat::Png, ImageFormat::Jpeg].into_iter();
        let mut figures = encodings.filter_map(|format| encode(&picture, format));
        if let Some(figure) = figures.find(|figure| figure.data.len() <= budget) {
            return Some(figure);
        }
        side = side * 2 / 3;
    }
    None
}

fn encode(picture: &DynamicImage, format: ImageFormat) -> Option<Figure> {
    let mut data = Cursor::new(Vec::new());
    let written = if format == ImageFormat::Jpeg {
        on_white(picture).write_with_encoder(JpegEncoder::new_with_quality(&mut data, JPEG_QUALITY))
    } else {
        picture.write_to(&mut data, format)
    };
    let (width, height) = (picture.width(), picture.height());
    written.ok().map(|()| Figure { format, data: data.into_inner(), width, height })
}

/// JPEG has no transparency, and black lettering on nothing would be black on black.
fn on_white(picture: &DynamicImage) -> RgbImage {
    let pixels = picture.to_rgba8();
    RgbImage::from_fn(pixels.width(), pixels.height(), |x, y| {
        let [red, green, blue, alpha] = pixels.get_pixel(x, y).0.map(u16::from);
        let blend = |colour: u16| u8::try_from(255 - (255 - colour) * alpha / 255).unwrap_or(255);
        Rgb([red, green, blue].map(blend))
    })
}
