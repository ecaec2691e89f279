//! Shares a number of bytes among matrices, so that the sum of their KL divergences is least.

use hipc_arch::{Conversion, FileTensor, GgmlType};
use hipc_ir::format::{Float, Row};

/// The rows of each matrix on which the types are compared.
const SAMPLED_ROWS: usize = 16;

/// One type that a tensor could have.
#[derive(Clone, Copy, Debug)]
pub struct Offer {
    pub kind: GgmlType,
    pub bytes: u64,
    /// The KL divergence that the tensor is expected to cause in it.
    pub loss: f64,
}

/// The types among which a tensor's is chosen.
pub fn choices(tensor: &FileTensor) -> impl Iterator<Item = GgmlType> {
    let is_worthwhile = |kind: &GgmlType| kind.group().is_some() || *kind == GgmlType::Float(Float::Bf16);
    GgmlType::all().filter(is_worthwhile).filter(|kind| kind.fits(tensor.columns()))
}

/// The squared error that a type leaves in a sample of a tensor's rows.
fn sampled_error(conversion: &Conversion, tensor: &FileTensor, kind: GgmlType) -> f64 {
    let weights = &conversion.model.weights;
    let width = tensor.columns();
    let mut scratch = Row::default();
    let mut values = vec![0.0; width];
    let mut rounded = vec![0.0; width];
    let mut error = 0.0;
    for part in tensor.holds() {
        let rows = conversion.model.graph.tensors[part].rows();
        for row in (0..rows).step_by(rows.div_ceil(SAMPLED_ROWS)) {
            weights.dequantize(part, row, &mut scratch, &mut values);
            kind.unpack(&kind.round(&values, width, None), &mut scratch);
            kind.format().dequantize(&scratch, &mut rounded);
            error +=
                values.iter().zip(&rounded).map(|(value, rounded)| f64::from(value - rounded).powi(2)).sum::<f64>();
        }
        weights.release(part, 0..rows);
    }
    error
}

/// A tensor's loss is `measured` in the type `probed`, and is taken to follow the squared error from there.
pub fn offers(conversion: &Conversion, tensor: &FileTensor, probed: GgmlType, measured: f64) -> Vec<Offer> {
    let probed_error = sampled_error(conversion, tensor, probed).max(f64::MIN_POSITIVE);
    let offer = |kind: GgmlType| Offer {
        kind,
        bytes: kind.bytes(tensor.weights()).next_multiple_of(hipc_arch::gguf_header::ALIGNMENT) as u64,
        loss: measured * sampled_error(conversion, tensor, kind) / probed_error,
    };
    choices(tensor).map(offer).collect()
}

/// One offer for each tensor. From the smallest of each, it keeps making the change that saves the most loss for each further
/// byte, among those that `spare` bytes still have room for.
pub fn allocate(offers: &[Vec<Offer>], mut spare: u64) -> Vec<Offer> {
    let smallest = |own: &Vec<Offer>| {
        own.iter().copied().min_by(|one, other| one.bytes.cmp(&other.bytes).then(one.loss.total_cmp(&other.loss)))
    };
    let mut chosen = Vec::from_iter(offers.iter().filter_map(smallest));
    loop {
        let mut best = None::<(f64, usize, Offer)>;
        for (tensor, (own, now)) in offers.iter().zip(&chosen).enumerate() {
            for &offer in own.iter().filter(|offer| offer.bytes > now.bytes && offer.bytes - now.bytes <= spare) {
                let gain = (now.loss - offer.loss) / (offer.bytes - now.bytes) as f64;
                if gain > best.map_or(0.0, |(most, ..)| most) {
                    best = Some((gain, tensor, offer));
                }
            }
        }
        let Some((_, tensor, offer)) = best else { return chosen };
        spare -= offer.bytes - chosen[tensor].bytes;
        chosen[tensor] = offer;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn offers_of(losses: [f64; 3]) -> Vec<Offer> {
        [10, 20, 40].into_iter().zip(losses).map(|(bytes, loss)| Offer { kind: GgmlType::F32, bytes, loss }).collect()
    }

    #[test]
    fn bytes_go_where_they_save_the_most_and_never_past_the_limit() {
        let offers = [offers_of([1.0, 0.5, 0.4]), offers_of([9.0, 4.0, 1.0]), offers_of([0.0, 0.0, 0.0])];
        let bytes_with = |spare| Vec::from_iter(allocate(&offers, spare).iter().map(|offer| offer.bytes));
        assert_eq!(bytes_with(9), [10, 10, 10]);
        assert_eq!(bytes_with(10), [10, 20, 10]);
        assert_eq!(bytes_with(29), [20, 20, 10]);
        assert_eq!(bytes_with(30), [10, 40, 10]);
        assert_eq!(bytes_with(1000), [40, 40, 10]);
    }
}
