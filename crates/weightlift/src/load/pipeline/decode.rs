//! Turns the bytes that were read into the tensors that were asked for: decrypts, checks, gathers and converts them.

use std::sync::Arc;

use futures_util::future::try_join_all;

use super::SpanReader;
use super::decrypt::Keyring;
use super::recode::{ConvertOnRead, Recode};
use super::span::{FetchedExtent, LoadedTensor, Memory, Output};
use super::verify::verify;
use super::workers::{JOB_BYTES, Workers};
use crate::base::error::{Error, ErrorCode, Result};
use crate::base::memory::Block;
use crate::fetch::transfer::Transfer;
use crate::format::layout::Layout;
use crate::format::{Hashes, Protection, Seal};
use crate::load::hash_plan::HashPlan;
use crate::request::options::{LoadSettings, Verify};
use crate::request::tensor::TensorInfo;

/// Decodes the extents of one load after they have been read.
pub(super) struct Decoder {
    transfer: Arc<Transfer>,
    plan: Arc<HashPlan>,
    keyring: Keyring,
    workers: Workers,
}

impl Decoder {
    /// Creates a decoder. Fails at once if a wanted tensor is encrypted and no usable key or passphrase is set.
    pub(super) fn new<'a>(
        reader: &SpanReader,
        settings: &LoadSettings,
        mut wanted: impl Iterator<Item = &'a TensorInfo>,
    ) -> Result<Self> {
        let keyring = Keyring::new(settings.decryption.clone());
        let workers = Workers::new(settings.tuning.cores);
        let decoder = Self { transfer: Arc::clone(&reader.transfer), plan: Arc::clone(&reader.plan), keyring, workers };
        if let Some(tensor) = wanted.find(|tensor| tensor.entry().is_encrypted()) {
            decoder.keyring.secret().map_err(|error| decoder.prefix_with_url(tensor, error))?;
        }
        Ok(decoder)
    }

    /// Puts the URL of the tensor's file in front of an error's message, such as "is encrypted".
    fn prefix_with_url(&self, tensor: &TensorInfo, error: Error) -> Error {
        error.map_message(|what| format!("{} {what}", self.transfer.store.url(&tensor.object().path)))
    }

    /// The converter that recodes a tensor as it is read, if it has one.
    ///
    /// A tensor that is hashed or encrypted has none, since its stored bytes are still needed after the read.
    pub(super) fn convert_on_read(&self, info: &TensorInfo) -> Option<ConvertOnRead> {
        let is_hashed = || self.plan.checks(info.object()).file || self.plan.checks_tensor(info);
        ConvertOnRead::new(info, &self.transfer.counters).filter(|_| !is_hashed() && !info.entry().is_encrypted())
    }

    /// Decodes a span's extents, and returns their tensors in order.
    pub(super) async fn decode(&self, extents: Vec<FetchedExtent>) -> Result<Vec<LoadedTensor>> {
        let needs_work = |Output { info, memory }: &Output| {
            let entry = info.entry();
            memory.is_some() || entry.needs_recoding() || entry.is_encrypted() || self.plan.checks_tensor(info)
        };
        if !extents.iter().any(|extent| !extent.is_recoded && extent.outputs.iter().any(needs_work)) {
            let into_tensor = |mut extent: FetchedExtent| Some(extent.source.into_tensor(extent.outputs.pop()?.info));
            return Ok(extents.into_iter().filter_map(into_tensor).collect());
        }
        let decoded = try_join_all(extents.into_iter().map(|extent| Box::pin(self.decode_extent(extent)))).await?;
        Ok(decoded.into_iter().flatten().collect())
    }

    /// Decrypts and checks an extent's bytes, copies them to its tensors, and recodes the tensor that holds them.
    async fn decode_extent(&self, extent: FetchedExtent) -> Result<Vec<LoadedTensor>> {
        let FetchedExtent { start, mut source, record, mut outputs, is_recoded } = extent;
        let mut previous_seal = None;
        for info in outputs.iter().map(|output| output.info.clone()).collect::<Vec<_>>() {
            // Tied tensors are adjacent and have the same range and seal, so their bytes are unsealed only once.
            let seal = Some((info.entry().range.clone(), info.entry().seal().cloned()));
            if seal != previous_seal {
                let unsealed = self.unseal(source, start, &record, &info).await;
                if unsealed.as_ref().is_err_and(|error| error.code() == ErrorCode::Corrupt) {
                    // The bytes may have been damaged on their way into a cache, where every later load would get them.
                    Box::pin(self.transfer.discard_cached(info.object())).await;
                }
                source = unsealed.map_err(|error| self.prefix_with_url(&info, error))?;
            }
            previous_seal = seal;
        }

        // An extent that was read into the caller's memory has only that one tensor, so there is nothing to copy.
        if let Memory::Own(block) = source {
            let block = Arc::new(block);
            outputs = try_join_all(outputs.into_iter().map(|output| self.copy(&block, start, output))).await?;
            source = Memory::Own(Arc::into_inner(block).expect("every copy has ended"));
        }
        let mut source = Some(source);
        let mut tensors = Vec::new();
        for Output { info, memory } in outputs {
            let is_in_place = memory.is_none();
            let mut memory = memory.or_else(|| source.take()).expect("one tensor at most is its extent's source");
            if is_in_place && info.entry().needs_recoding() && !is_recoded {
                let recode = Recode::new(&info, &self.transfer.counters);
                memory = self.workers.apply(memory, move |bytes| recode.in_place(bytes)).await?;
            }
            tensors.push(memory.into_tensor(info));
        }
        Ok(tensors)
    }

    /// Decrypts and checks one tensor's bytes in `source`, which holds the file's bytes from offset `start`.
    async fn unseal(&self, mut source: Memory, start: u64, record: &[u8], info: &TensorInfo) -> Result<Memory> {
        let entry = info.entry();
        let is_checked = self.plan.checks_tensor(info);
        let Protection { mut hashes, cipher } = match entry.seal().filter(|_| is_checked || entry.is_encrypted()) {
            None => return Ok(source),
            Some(&Seal::Crc32(crc32)) => {
                Protection { hashes: Hashes { crc32: Some(crc32), ..Hashes::default() }, cipher: None }
            }
            Some(Seal::Tensorizer(layout)) => layout.parse(record, entry.sealed_entry_and_offset().0)?,
        };
        if let Some(cipher) = cipher {
            source = self.keyring.decrypt(source, cipher, info, &self.workers).await?;
        }
        if !is_checked {
            return Ok(source);
        }
        if self.plan.verify != Verify::Everything && hashes.crc32.is_some() {
            // The CRC-32 finds accidental damage as well as the SHA-256 does, in a tenth of the time.
            hashes.sha256 = None;
        }
        let range = (entry.range.start - start) as usize..(entry.range.end - start) as usize;
        verify(source, range, hashes, info.name(), &self.workers).await
    }

    /// Fills a tensor from `source`, which holds the file's bytes from offset `start`, unless it was read in place.
    async fn copy(&self, source: &Arc<Block>, start: u64, output: Output) -> Result<Output> {
        let Output { info, memory } = output;
        let memory = match memory {
            None => None,
            Some(memory) if info.entry().range.is_empty() => {
                Some(self.workers.apply(memory, |bytes| bytes.fill(0)).await?)
            }
            Some(memory) => {
                let mut jobs = Vec::new();
                for piece in Layout::of(info.entry(), start).pieces(JOB_BYTES) {
                    let source = Arc::clone(source);
                    let recode = Recode::new(&info, &self.transfer.counters);
                    jobs.push((recode.output_len(&piece), move |target: &mut [u8]| {
                        recode.copy(&piece, Block::as_ref(&source), target);
                        Ok(())
                    }));
                }
                Some(self.workers.run_split(memory, jobs).await?)
            }
        };
        Ok(Output { info, memory })
    }
}
