//! Decompresses a layer, which may be made of many gzip members or zstd frames.

use std::io::{self, BufRead, BufReader, Read};

use flate2::bufread::MultiGzDecoder;
use ruzstd::decoding::errors::{FrameDecoderError, ReadFrameHeaderError};
use ruzstd::decoding::{BlockDecodingStrategy, FrameDecoder};

use crate::store::oci::Compression;

const BUFFER: usize = 256 << 10;

pub(super) fn decompress<'a>(stored: impl BufRead + 'a, compression: Option<Compression>) -> Box<dyn BufRead + 'a> {
    match compression {
        None => Box::new(stored),
        Some(Compression::Gzip) => Box::new(BufReader::with_capacity(BUFFER, MultiGzDecoder::new(stored))),
        Some(Compression::Zstd) => {
            Box::new(BufReader::with_capacity(BUFFER, ZstdFrames { stored, frame: FrameDecoder::new() }))
        }
    }
}

/// The library's own reader stops after one frame.
struct ZstdFrames<R> {
    stored: R,
    frame: FrameDecoder,
}

impl<R: BufRead> Read for ZstdFrames<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.frame.can_collect() == 0 {
            let step = if !self.frame.is_finished() {
                self.frame.decode_blocks(&mut self.stored, BlockDecodingStrategy::UptoBytes(BUFFER)).map(drop)
            } else if self.stored.fill_buf()?.is_empty() {
                return Ok(0);
            } else {
                self.frame.reset(&mut self.stored)
            };
            match step {
                Err(FrameDecoderError::ReadFrameHeaderError(ReadFrameHeaderError::SkipFrame { length, .. })) => {
                    io::copy(&mut self.stored.by_ref().take(length.into()), &mut io::sink())?;
                }
                step => step.map_err(io::Error::other)?,
            }
        }
        self.frame.read(buffer)
    }
}
