// The part of the CUDA driver that lightop calls, by way of cudaGetDriverEntryPointByVersion.
#pragma once

enum CUresult { CUDA_SUCCESS };
using CUcontext = const struct Card*;

CUresult cuCtxGetCurrent(CUcontext* context);
CUresult cuCtxSetCurrent(CUcontext context);
